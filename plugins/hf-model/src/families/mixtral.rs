//! Mixtral: Mistral with routed experts.

use recipec_sdk::schema::{Experts, MlpKind, Model, TensorRule};
use serde_json::{Value, json};

use super::mistral::MISTRAL;
use crate::config::Config;
use crate::decoder::{self, Defaults, layer_rules};
use crate::experts;
use crate::family::{Described, Family};
use crate::tensors::rules;

pub const FAMILY: Family =
    Family { write, ..Family::new(&["mixtral"], Some("MixtralForCausalLM"), read) };

const MIXTRAL: Defaults = Defaults { eps: 1e-5, rope_base: 1e6, ..MISTRAL };

fn read(config: &Config) -> Described {
    config.require("router_jitter_noise", 0.0);
    // The balancing loss applies either way.
    config.ignore("output_router_logits");
    let count = config.size(config.either("num_local_experts", "num_experts"), 8);
    let mut experts = Experts::new(count, config.size("num_experts_per_tok", 2));
    experts.renormalize = true;
    experts.balance = config.number("router_aux_loss_coef", 0.001);
    let mut blocks = MIXTRAL.blocks(config);
    blocks.attention.window = config.optional_size("sliding_window");
    blocks.mlp.experts = Some(experts);

    let mut described = MIXTRAL.described(config, blocks);
    described.stored.tensors.extend(separate_experts(count));
    described.parts.other_layouts = stacked_experts();
    described.export.fused_modules = ["w1", "w2", "w3"].map(str::to_owned).into();
    described
}

/// Each is named, because recipes built with 0.1.0 cannot be given `{e}`.
fn separate_experts(count: usize) -> Vec<TensorRule> {
    let mut all = Vec::from_iter(layer_rules(&[("block_sparse_moe.gate", "mlp.router")]));
    for expert in 0..count.min(1024) {
        let stored = format!("model.layers.{{n}}.block_sparse_moe.experts.{expert}.");
        let own = format!("decoder.blocks.{{n}}.mlp.experts.{expert}.");
        all.extend(rules(&stored, &own, &[("w1", "gate"), ("w3", "up"), ("w2", "down")]));
    }
    all
}

/// As transformers 5 holds the experts, and may save them: stacked, with the gate joined on.
fn stacked_experts() -> Vec<TensorRule> {
    let stacks = experts::stacks("model.layers.{n}.mlp.experts", MlpKind::Gated);
    layer_rules(&[("mlp.gate", "mlp.router")]).chain(stacks).collect()
}

fn write(model: &Model) -> Option<Value> {
    let blocks = &model.decoder.blocks;
    let experts = blocks.mlp.experts?;
    let own = json!({
        "sliding_window": blocks.attention.window,
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "router_aux_loss_coef": experts.balance,
    });
    decoder::written(model, own)
}
