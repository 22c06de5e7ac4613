//! Qwen3.5 with routed experts, beside a shared one that has a gate.

use recipec_sdk::schema::{Activation, Blocks, Experts, Mlp, MlpKind, Tensor};

use super::qwen3_5::{QWEN3_5, hybrid, projections};
use crate::branches::resized;
use crate::config::Config;
use crate::decoder::{Defaults, layer_rules};
use crate::experts;
use crate::family::{Described, Family};

pub const FAMILY: Family =
    Family::language_model(&["qwen3_5_moe_text"], "Qwen3_5MoeForCausalLM", read);

pub(super) const QWEN3_5_MOE: Defaults =
    Defaults { width: 2048, layers: 40, kv_heads: Some(2), ..QWEN3_5 };

pub(super) struct Mixture {
    width: usize,
    routed: Mlp,
    shared: Mlp,
}

impl Mixture {
    pub fn read(
        config: &Config,
        sizes: &Blocks,
        [count, top_k]: [usize; 2],
        renormalize: bool,
    ) -> Self {
        let mut routing = Experts::new(
            config.size("num_experts", count),
            config.size("num_experts_per_tok", top_k),
        );
        routing.renormalize = renormalize;
        routing.balance = experts::balance(config);
        Self {
            width: sizes.width,
            routed: experts::routed(&sizes.mlp, config.size("moe_intermediate_size", 512), routing),
            shared: resized(&sizes.mlp, config.size("shared_expert_intermediate_size", 512)),
        }
    }

    pub fn forward<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        let gate = x.linear("shared_expert_gate", 1).repeat(self.width);
        let shared = x.mlp("shared_expert", &self.shared, self.width);
        gate.activation(Activation::Sigmoid) * shared + x.mlp("mlp", &self.routed, self.width)
    }

    pub fn add_rules(mut described: Described) -> Described {
        experts::add_rules(&mut described, "model.layers.{n}.mlp", MlpKind::Gated);
        described
            .stored
            .tensors
            .extend(experts::shared_rules("model.layers.{n}.mlp.shared_expert"));
        described
            .stored
            .tensors
            .extend(layer_rules(&[("mlp.shared_expert_gate", "shared_expert_gate")]));
        described
    }
}

fn read(config: &Config) -> Described {
    config.require("norm_topk_prob", true);
    let sizes = QWEN3_5_MOE.biased_blocks(config, false);
    let mixture = Mixture::read(config, &sizes, [256, 8], true);
    Mixture::add_rules(hybrid(
        config,
        &QWEN3_5_MOE,
        &sizes,
        projections,
        |_| true,
        |_, x| mixture.forward(x),
    ))
}
