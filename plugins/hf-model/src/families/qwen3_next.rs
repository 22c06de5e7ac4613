//! Qwen3-Next: Qwen3.5 with experts, where the delta rule's projections are joined key head by key head.

use recipec_sdk::schema::Tensor;

use super::qwen3_5::{DeltaSizes, hybrid};
use super::qwen3_5_moe::{Mixture, QWEN3_5_MOE};
use super::qwen3_moe::sparse_layers;
use crate::config::Config;
use crate::decoder::Defaults;
use crate::family::{Described, Family};

pub const FAMILY: Family = Family::language_model(&["qwen3_next"], "Qwen3NextForCausalLM", read);

const QWEN3_NEXT: Defaults = Defaults { vocab_size: 151_936, layers: 48, ffn: 5632, ..QWEN3_5_MOE };

fn projections(
    x: Tensor,
    DeltaSizes { heads, key_heads, key_dim, value_dim }: DeltaSizes,
) -> [Tensor; 4] {
    let group = heads / key_heads.max(1);
    let joined =
        x.linear("delta.query_key_value_gate", 2 * (key_heads * key_dim + heads * value_dim));
    let [q, k, v, gate] =
        joined.split(key_heads, [key_dim, key_dim, group * value_dim, group * value_dim]);
    let [strengths, steps] =
        x.linear("delta.strength_step", 2 * heads).split(key_heads, [group; 2]);
    [q.join(1, &[k, v]), gate, strengths, steps]
}

fn read(config: &Config) -> Described {
    let sizes = QWEN3_NEXT.biased_blocks(config, false);
    let mixture = Mixture::read(config, &sizes, [512, 10], config.flag("norm_topk_prob", true));
    let is_sparse = sparse_layers(config);
    Mixture::add_rules(hybrid(config, &QWEN3_NEXT, &sizes, projections, &is_sparse, |number, x| {
        match is_sparse(number) {
            true => mixture.forward(x),
            false => x.mlp("mlp", &sizes.mlp, sizes.width),
        }
    }))
}
