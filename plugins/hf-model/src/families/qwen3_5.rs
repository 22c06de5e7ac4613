//! Qwen3.5's text model. Three layers in four mix tokens by the gated delta rule, and the fourth by
//! attention whose output is gated. Norms scale by 1 + weight.

use recipec_sdk::schema::{Activation, Blocks, Linear, NormScale, Normalization, Tensor};

use super::qwen2::QWEN2;
use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults, QK_NORMS};
use crate::family::{Described, Family};
use crate::rope::{self, FULL};

pub const FAMILY: Family = Family::language_model(&["qwen3_5_text"], "Qwen3_5ForCausalLM", read);

pub(super) const QWEN3_5: Defaults = Defaults {
    vocab_size: 248_320,
    heads: 16,
    kv_heads: Some(4),
    head_dim: Some(256),
    ffn: 12_288,
    ..QWEN2
};
const LINEAR: &str = "linear_attention";

const DELTA_NET: [(&str, &str); 11] = [
    ("linear_attn.in_proj_qkv", "delta.query_key_value"),
    ("linear_attn.in_proj_z", "delta.gate"),
    ("linear_attn.in_proj_b", "delta.strength"),
    ("linear_attn.in_proj_a", "delta.step"),
    ("linear_attn.in_proj_qkvz", "delta.query_key_value_gate"),
    ("linear_attn.in_proj_ba", "delta.strength_step"),
    ("linear_attn.conv1d", "delta.convolution"),
    ("linear_attn.A_log", "delta.a_log"),
    ("linear_attn.dt_bias", "delta.dt_bias"),
    ("linear_attn.norm", "delta.norm"),
    ("linear_attn.out_proj", "delta.output"),
];

#[derive(Clone, Copy)]
pub(super) struct DeltaSizes {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// Gives the queries, keys and values side by side, then the gate, the strengths and the steps.
pub(super) type Projections = for<'a> fn(Tensor<'a>, DeltaSizes) -> [Tensor<'a>; 4];

pub(super) fn projections(x: Tensor, sizes: DeltaSizes) -> [Tensor; 4] {
    let (keys, values) = (sizes.key_heads * sizes.key_dim, sizes.heads * sizes.value_dim);
    [
        x.linear("delta.query_key_value", 2 * keys + values),
        x.linear("delta.gate", values),
        x.linear("delta.strength", sizes.heads),
        x.linear("delta.step", sizes.heads),
    ]
}

fn delta_net<'a>(
    x: Tensor<'a>,
    sizes: &Blocks,
    delta: DeltaSizes,
    taps: usize,
    project: Projections,
) -> Tensor<'a> {
    let DeltaSizes { heads, key_heads, key_dim, value_dim } = delta;
    let [joined, gate, strengths, steps] = project(x, delta);
    let mixed =
        joined.convolution("delta.convolution", taps, false).activation(sizes.mlp.activation);
    let [q, k, v] = mixed.split(1, [key_heads * key_dim, key_heads * key_dim, heads * value_dim]);
    // RMSNorm leaves a head with a length of √`key_dim`.
    let length = (key_dim as f64).sqrt();
    let norm =
        Normalization::rms(1e-6 / key_dim as f64).with_scale(NormScale::None).per_head(key_dim);
    let q = q.norm("delta.query_norm", norm).scale(length.powi(-2));
    let k = k.norm("delta.key_norm", norm).scale(length.recip());
    let read = q.recurrence("delta", &[k, v, steps, strengths], heads, key_heads);
    let normed = read.norm("delta.norm", Normalization::from(sizes.norm).per_head(value_dim));
    (gate.activation(Activation::Silu) * normed)
        .linear("delta.output", Linear::residual(sizes.width))
}

fn gated_attention<'a>(x: Tensor<'a>, attention: &SelfAttention) -> Tensor<'a> {
    let sizes = &attention.sizes;
    let joined = Linear::new(2 * sizes.heads * sizes.head_dim).with_bias(sizes.qkv_bias);
    let [queries, gate] =
        x.linear("attention.query", joined).split(sizes.heads, [sizes.head_dim; 2]);
    let mixed = attention.placed(queries, "query").attention(
        "attention",
        attention.keys(x),
        attention.values(x),
        attention.heads,
    );
    attention.output(gate.activation(Activation::Sigmoid) * mixed)
}

/// `mlp` takes a layer's number. `is_sparse` says which layers' differ from the others'.
pub(super) fn hybrid(
    config: &Config,
    usual: &Defaults,
    sizes: &Blocks,
    project: Projections,
    is_sparse: impl Fn(usize) -> bool,
    mlp: impl for<'a> Fn(usize, Tensor<'a>) -> Tensor<'a>,
) -> Described {
    // For multi-token prediction, and for serving.
    config.ignore(
        "mtp_num_hidden_layers mtp_use_dedicated_embeddings mamba_ssm_dtype mlp_only_layers",
    );
    config.require("attn_output_gate", true);
    config.require("output_gate_type", "swish");
    let section = config.section(rope::key(config));
    // In text, all axes have the same position.
    section.ignore("mrope_section mrope_interleaved");
    let (positions, rope) =
        rope::read_with(config, &section, usual.usual_rope(config, sizes).partial(0.25));
    let norm = Normalization::from(sizes.norm).with_scale(NormScale::OnePlusWeight);
    let attention = SelfAttention::new(sizes, Some(&rope)).with_head_norm(norm);
    let delta = DeltaSizes {
        heads: config.count("linear_num_value_heads", 32),
        key_heads: config.count("linear_num_key_heads", 16),
        key_dim: config.count("linear_key_head_dim", 128),
        value_dim: config.count("linear_value_head_dim", 128),
    };
    let taps = config.size("linear_conv_kernel_dim", 4);
    let interval = config.size("full_attention_interval", 4);
    let is_linear =
        decoder::layers_of_type(config, sizes.layers, LINEAR, |layer| (layer + 1) % interval != 0);

    let kind = |number: usize| {
        if is_linear[number] { LINEAR } else { FULL }.to_owned()
            + if is_sparse(number) { "_sparse" } else { "" }
    };
    let layer = |number: usize| match is_linear[number] {
        true => {
            pre_norm_layer(norm, |x| delta_net(x, sizes, delta, taps, project), |x| mlp(number, x))
        }
        false => pre_norm_layer(norm, |x| gated_attention(x, &attention), |x| mlp(number, x)),
    };
    let decoder = usual.decoder(config, positions, decoder::stack(sizes, norm, kind, layer));
    let mut described = decoder::described(decoder, &[&DELTA_NET[..], &QK_NORMS].concat());
    let kept = [["model.language_model.", "model."], ["mtp.", "mtp."]];
    described.stored.renames.splice(..0, kept.map(|pair| pair.map(str::to_owned)));
    described.stored.carried.push("mtp".to_owned());
    described
}

fn read(config: &Config) -> Described {
    let sizes = QWEN3_5.biased_blocks(config, false);
    hybrid(
        config,
        &QWEN3_5,
        &sizes,
        projections,
        |_| false,
        |_, x| x.mlp("mlp", &sizes.mlp, sizes.width),
    )
}
