//! Qwen3 with routed experts in some or all layers.

use recipec_sdk::schema::{Experts, MlpKind};

use super::qwen2::QWEN2;
use super::qwen3::window;
use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults, QK_NORMS};
use crate::family::{Described, Family};
use crate::{experts, rope};

pub const FAMILY: Family = Family::language_model(&["qwen3_moe"], "Qwen3MoeForCausalLM", read);

const QWEN3_MOE: Defaults =
    Defaults { width: 2048, layers: 24, kv_heads: Some(4), ffn: 6144, ..QWEN2 };

/// Whether a layer has experts.
pub(super) fn sparse_layers(config: &Config) -> impl Fn(usize) -> bool + use<> {
    let (step, dense) =
        (config.size("decoder_sparse_step", 1), config.layer_set("mlp_only_layers"));
    move |layer| (layer + 1) % step == 0 && !dense.as_ref().is_some_and(|is_dense| is_dense(layer))
}

fn read(config: &Config) -> Described {
    let mut routing = routing(config, [128, 8]);
    routing.renormalize = config.flag("norm_topk_prob", false);
    let mut described = read_with(config, &QWEN3_MOE, window(config), (routing, 768));
    experts::add_rules(&mut described, "model.layers.{n}.mlp", MlpKind::Gated);
    described
}

pub(super) fn routing(config: &Config, [count, top_k]: [usize; 2]) -> Experts {
    let count = config.size(config.either("num_local_experts", "num_experts"), count);
    let mut routing = Experts::new(count, config.size("num_experts_per_tok", top_k));
    routing.balance = experts::balance(config);
    routing
}

/// Without rules for the experts. `ffn` is their usual inner width.
pub(super) fn read_with(
    config: &Config,
    usual: &Defaults,
    window: Option<usize>,
    (routing, ffn): (Experts, usize),
) -> Described {
    let sizes = usual.biased_blocks(config, false);
    let (positions, rope) = rope::read(config, usual.usual_rope(config, &sizes));
    let attention =
        SelfAttention::new(&sizes, Some(&rope)).with_head_norm(sizes.norm).with_window(window);
    let routed = experts::routed(&sizes.mlp, config.size("moe_intermediate_size", ffn), routing);

    let is_sparse = sparse_layers(config);
    let layer = |number| {
        let mlp = if is_sparse(number) { &routed } else { &sizes.mlp };
        pre_norm_layer(sizes.norm, |x| attention.forward(x), |x| x.mlp("mlp", mlp, sizes.width))
    };
    let blocks = decoder::stack(
        &sizes,
        sizes.norm,
        |number| if is_sparse(number) { "sparse" } else { "dense" },
        layer,
    );
    decoder::described(usual.decoder(config, positions, blocks), &QK_NORMS)
}
