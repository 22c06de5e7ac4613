//! gpt-oss. Each head has a sink, every other layer a window, and the experts a clamped activation.

use std::sync::LazyLock;

use recipec_sdk::schema::{Activation, Experts, Linear, Mlp, MlpKind, TensorRule};
use serde_json::{Value, json};

use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA, attention_type};
use crate::family::{Described, Family};
use crate::{experts, rope};

pub const FAMILY: Family = Family::language_model(&["gpt_oss"], "GptOssForCausalLM", read);

const GPT_OSS: Defaults = Defaults {
    vocab_size: 201_088,
    width: 2880,
    layers: 36,
    heads: 64,
    kv_heads: Some(8),
    head_dim: Some(64),
    ffn: 2880,
    eps: 1e-5,
    max_len: 131_072,
    rope_base: 150_000.0,
    ..LLAMA
};

static ROPE: LazyLock<Value> = LazyLock::new(
    || json!({ "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 }),
);

const LAYER: [(&str, &str); 2] =
    [("self_attn.sinks", "attention.sinks"), ("mlp.router", "mlp.router")];

/// Each matrix is transposed, and the columns of the gate and of up alternate.
fn expert_rules(ffn: usize) -> [TensorRule; 4] {
    let rule = |name: &str, parts: &[&str]| {
        let mut rule = experts::stack(format!("model.layers.{{n}}.mlp.experts.{name}"), parts);
        rule.transposed = true;
        rule.interleaved = (parts.len() > 1).then_some(ffn);
        rule
    };
    [
        rule("gate_up_proj", &["gate.weight", "up.weight"]),
        rule("gate_up_proj_bias", &["gate.bias", "up.bias"]),
        rule("down_proj", &["down.weight"]),
        rule("down_proj_bias", &["down.bias"]),
    ]
}

fn read(config: &Config) -> Described {
    // The names that the model's first code has for two settings.
    config.ignore("experts_per_token initial_context_length");
    config.require("swiglu_alpha", 1.702);
    let sizes = GPT_OSS.biased_blocks(config, true);
    let section = config.section_or(rope::key(config), &ROPE);
    let (positions, rope) = rope::read_with(config, &section, GPT_OSS.usual_rope(config, &sizes));
    let mut attention = SelfAttention::new(&sizes, Some(&rope));
    attention.heads.sinks = true;
    let window = config.nullable_size("sliding_window", Some(128));
    let windows = decoder::windows(config, sizes.layers, window, |layer| layer % 2 == 0);

    let count = config.size(config.either("num_local_experts", "num_experts"), 128);
    let mut mlp = Mlp::new(MlpKind::Gated, sizes.mlp.ffn, Activation::QuickGelu);
    mlp.bias = true;
    mlp.limit = Some(config.number("swiglu_limit", 7.0));
    let routing = mlp.experts.insert(Experts::new(count, config.size("num_experts_per_tok", 4)));
    routing.renormalize = true;
    routing.balance = experts::balance(config);
    let router = Linear::new(count).with_bias(true).without_adapter();

    let layer = |number: usize| {
        let attention = attention.with_window(windows[number]);
        pre_norm_layer(
            sizes.norm,
            |x| attention.forward(x),
            |x| x.experts("mlp", x.linear("mlp.router", router), &mlp),
        )
    };
    let blocks =
        decoder::stack(&sizes, sizes.norm, |number| attention_type(windows[number]), layer);
    let mut described = decoder::described(GPT_OSS.decoder(config, positions, blocks), &LAYER);
    described.stored.tensors.extend(expert_rules(mlp.ffn));
    described
}
