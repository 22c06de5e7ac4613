//! Gemma 3's text model. Each branch is normed on both sides, norms scale by 1 + weight, and most
//! layers have a window and a RoPE of their own.

use recipec_sdk::schema::{
    Activation, Blocks, Heads, Linear, Node, NormScale, Normalization, Positions, Rope, nodes,
};
use serde_json::Value;

use crate::config::Config;
use crate::decoder::{self, Defaults, FULL, SLIDING};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["gemma3_text"], "Gemma3ForCausalLM", read);

const GEMMA3: Defaults = Defaults {
    vocab_size: 262_208,
    width: 2304,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    ffn: 9216,
    activation: ("hidden_activation", Activation::GeluTanh),
    eps: 1e-6,
    max_len: 131_072,
    rope_base: 1e6,
    tied_head: true,
    padding_id: Some(0),
};

const LAYER: [(&str, &str); 13] = [
    ("input_layernorm", "attention_norm"),
    ("self_attn.q_proj", "attention.query"),
    ("self_attn.k_proj", "attention.key"),
    ("self_attn.v_proj", "attention.value"),
    ("self_attn.q_norm", "attention.query_norm"),
    ("self_attn.k_norm", "attention.key_norm"),
    ("self_attn.o_proj", "attention.output"),
    ("post_attention_layernorm", "attention_output_norm"),
    ("pre_feedforward_layernorm", "mlp_norm"),
    ("mlp.gate_proj", "mlp.gate"),
    ("mlp.up_proj", "mlp.up"),
    ("mlp.down_proj", "mlp.down"),
    ("post_feedforward_layernorm", "mlp_output_norm"),
];

fn layer(sizes: &Blocks, norm: Normalization, heads: Heads, rope: Rope) -> Vec<Node> {
    let Blocks { width, attention, mlp, .. } = sizes;
    let head_norm = norm.per_head(attention.head_dim);
    let output = Linear::residual(*width).with_bias(attention.output_bias);
    nodes(|x| {
        let normed = x.norm("attention_norm", norm);
        let q = normed.queries("attention", attention).norm("attention.query_norm", head_norm);
        let k = normed.keys("attention", attention).norm("attention.key_norm", head_norm);
        let v = normed.values("attention", attention);
        let mixed = q.rope(rope).attention("attention", k.rope(rope), v, heads);
        let branch = mixed.linear("attention.output", output).norm("attention_output_norm", norm);
        let x = x + branch.dropout("attention.dropout", 0.0);

        let branch = x.norm("mlp_norm", norm).mlp("mlp", mlp, *width).norm("mlp_output_norm", norm);
        x + branch.dropout("mlp.dropout", 0.0)
    })
}

/// The positions of the full layers, and the RoPE of the sliding ones. transformers 5 keeps a
/// section for each, and 4 had keys of their own.
fn ropes(config: &Config, head_dim: usize) -> (Positions, Rope) {
    let max_len = GEMMA3.max_len(config);
    let sections = config.section("rope_parameters");
    let full = sections.section(FULL);
    let sliding = sections.section(SLIDING);
    let older = config.section("rope_scaling");

    let base = full.number("rope_theta", config.number("rope_theta", GEMMA3.rope_base));
    let base = older.number("rope_theta", base);
    let mut scaling = rope::scaling(&full, max_len);
    // It is laid over a section that has a `rope_type`, so its `type` would count for nothing.
    if older.has("rope_type") {
        scaling = rope::scaling(&older, max_len);
    }
    let local_base = sliding.number("rope_theta", config.number("rope_local_base_freq", 1e4));
    let local = Rope::new(head_dim).with_base(local_base, rope::scaling(&sliding, max_len));
    (Positions::scaled_rope(base, Some(max_len), scaling), local)
}

fn read(config: &Config) -> Described {
    config.require("final_logit_softcapping", Value::Null);
    config.require("use_bidirectional_attention", false);
    // transformers never passes the cap on, and reads `hidden_activation`.
    config.ignore("attn_logit_softcapping hidden_act");
    let mut sizes = GEMMA3.blocks(config);
    sizes.attention.qkv_bias = config.flag("attention_bias", false);
    sizes.attention.output_bias = sizes.attention.qkv_bias;

    let norm = Normalization::from(sizes.norm).with_scale(NormScale::OnePlusWeight);
    let heads = Heads::from(&sizes.attention)
        .with_scale(config.number("query_pre_attn_scalar", 256.0).powf(-0.5));
    let window = config.nullable_size("sliding_window", Some(4096));
    let (positions, local_rope) = ropes(config, sizes.attention.head_dim);
    let of_kind = |kind: &str| match kind {
        SLIDING => layer(&sizes, norm, heads.with_window(window), local_rope),
        _ => layer(&sizes, norm, heads, Rope::new(sizes.attention.head_dim)),
    };

    let period = config.size("sliding_window_pattern", 6);
    let order = decoder::layer_types(config, sizes.layers, |layer| (layer + 1) % period != 0);
    let mut graph = decoder::graph(&order, of_kind, norm);
    graph.before = nodes(|x| x.scale((sizes.width as f64).sqrt()));
    let blocks = Blocks::of_graph(sizes.layers, sizes.width, graph);
    decoder::described(GEMMA3.decoder(config, positions, blocks), &LAYER)
}
