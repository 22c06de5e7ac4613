//! Gemma 2. Each branch is normed on both sides, norms scale by 1 + weight, every other layer has a
//! window, and scores and logits are soft-capped.

use recipec_sdk::schema::{Activation, Blocks, Node, NormScale, Normalization, nodes};

use crate::branches::{SelfAttention, joined};
use crate::config::Config;
use crate::decoder::{self, Defaults, attention_type};
use crate::family::{Described, Family};
use crate::rope;

pub const FAMILY: Family = Family::language_model(&["gemma2"], "Gemma2ForCausalLM", read);

pub(super) const GEMMA2: Defaults = Defaults {
    vocab_size: 256_000,
    width: 2304,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    ffn: 9216,
    activation: ("hidden_activation", Activation::GeluTanh),
    eps: 1e-6,
    max_len: 8192,
    rope_base: 1e4,
    tied_head: true,
    padding_id: Some(0),
};

pub(super) const SANDWICH: [(&str, &str); 3] = [
    ("post_attention_layernorm", "attention_output_norm"),
    ("pre_feedforward_layernorm", "mlp_norm"),
    ("post_feedforward_layernorm", "mlp_output_norm"),
];

pub(super) fn sizes(config: &Config, usual: &Defaults) -> Blocks {
    config.require("use_bidirectional_attention", false);
    // transformers reads `hidden_activation` and `sliding_window`.
    config.ignore("hidden_act sliding_window_size");
    let mut sizes = usual.biased_blocks(config, false);
    sizes.attention.scale = Some(config.number("query_pre_attn_scalar", 256.0).powf(-0.5));
    sizes
}

pub(super) fn norm(sizes: &Blocks) -> Normalization {
    Normalization::from(sizes.norm).with_scale(NormScale::OnePlusWeight)
}

fn layer(sizes: &Blocks, attention: &SelfAttention) -> Vec<Node> {
    let norm = norm(sizes);
    nodes(|x| {
        let branch = attention.forward(x.norm("attention_norm", norm));
        let x = joined(x, "attention", branch.norm("attention_output_norm", norm));
        let branch = x.norm("mlp_norm", norm).mlp("mlp", &sizes.mlp, sizes.width);
        joined(x, "mlp", branch.norm("mlp_output_norm", norm))
    })
}

/// `attention` gives that of a layer with such a window.
pub(super) fn stack(
    sizes: &Blocks,
    windows: &[Option<usize>],
    attention: impl Fn(Option<usize>) -> SelfAttention,
) -> Blocks {
    let kind = |number: usize| attention_type(windows[number]);
    let blocks = decoder::stack(sizes, norm(sizes), kind, |number| {
        layer(sizes, &attention(windows[number]))
    });
    decoder::with_before(blocks, nodes(|x| x.scale((sizes.width as f64).sqrt())))
}

fn read(config: &Config) -> Described {
    let sizes = sizes(config, &GEMMA2);
    let (positions, rope) = rope::read(config, GEMMA2.usual_rope(config, &sizes));
    let mut attention = SelfAttention::new(&sizes, Some(&rope));
    attention.heads.softcap = config.nullable_number("attn_logit_softcapping", 50.0);
    let window = config.nullable_size("sliding_window", Some(4096));
    let windows = decoder::windows(config, sizes.layers, window, |layer| layer % 2 == 0);

    let blocks = stack(&sizes, &windows, |window| attention.with_window(window));
    let mut decoder = GEMMA2.decoder(config, positions, blocks);
    decoder.logit_softcap = config.nullable_number("final_logit_softcapping", 30.0);
    decoder::described(decoder, &SANDWICH)
}
