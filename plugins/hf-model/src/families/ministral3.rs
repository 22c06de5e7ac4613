//! Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::mistral::MISTRAL;
use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["ministral3"], "Ministral3ForCausalLM", read);

const MINISTRAL3: Defaults = Defaults {
    vocab_size: 131_072,
    layers: 34,
    head_dim: Some(128),
    eps: 1e-5,
    max_len: 262_144,
    padding_id: Some(11),
    ..MISTRAL
};

static ROPE: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    })
});

fn read(config: &Config) -> Described {
    let sizes = MINISTRAL3.blocks(config);
    let usual = MINISTRAL3.usual_rope(config, &sizes);
    let section = config.section_or(rope::key(config), &ROPE);
    let (positions, rope) = rope::read_with(config, &section, usual);
    let beta = section.number("llama_4_scaling_beta", 0.0);
    let length = section.size("original_max_position_embeddings", usual.max_len);
    let attention =
        SelfAttention::new(&sizes, Some(&rope)).with_window(config.optional_size("sliding_window"));

    let layer = |_| {
        pre_norm_layer(
            sizes.norm,
            |x| {
                let queries = attention.queries(x).scale_by_position(beta, length);
                attention.output(queries.attention(
                    "attention",
                    attention.keys(x),
                    attention.values(x),
                    attention.heads,
                ))
            },
            |x| x.mlp("mlp", &sizes.mlp, sizes.width),
        )
    };
    let blocks = decoder::stack(&sizes, sizes.norm, |_| "layer", layer);
    decoder::described(MINISTRAL3.decoder(config, positions, blocks), &[])
}
