//! LFM2. Most layers mix tokens by a short convolution between two gates, and the others by attention.

use recipec_sdk::schema::{Activation, Linear, Model, Tensor};
use serde_json::{Value, json};

use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA};
use crate::family::{Described, Family};
use crate::rope::{self, FULL};

pub const FAMILY: Family =
    Family { write, ..Family::language_model(&["lfm2"], "Lfm2ForCausalLM", read) };

const LFM2: Defaults = Defaults {
    vocab_size: 65_536,
    width: 2560,
    kv_heads: Some(8),
    max_len: 128_000,
    rope_base: 1e6,
    tied_head: true,
    padding_id: Some(0),
    ..LLAMA
};
const CONV: &str = "conv";

/// transformers reads none of these: they are left over from the trainer that made the models.
const INERT: &str = "block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_swiglu \
    block_use_xavier_init conv_dim conv_dim_out conv_use_xavier_init num_heads theta use_pos_enc";

const LAYER: [(&str, &str); 11] = [
    ("operator_norm", "attention_norm"),
    ("self_attn.q_layernorm", "attention.query_norm"),
    ("self_attn.k_layernorm", "attention.key_norm"),
    ("self_attn.out_proj", "attention.output"),
    ("conv.in_proj", "conv.input"),
    ("conv.conv", "conv.convolution"),
    ("conv.out_proj", "conv.output"),
    ("ffn_norm", "mlp_norm"),
    ("feed_forward.w1", "mlp.gate"),
    ("feed_forward.w3", "mlp.up"),
    ("feed_forward.w2", "mlp.down"),
];

fn short_convolution(x: Tensor, width: usize, taps: usize, bias: bool) -> Tensor {
    let [before, after, x] =
        x.linear("conv.input", Linear::new(3 * width).with_bias(bias)).split(1, [width; 3]);
    let mixed = (before * x).convolution("conv.convolution", taps, bias);
    (after * mixed).linear("conv.output", Linear::residual(width).with_bias(bias))
}

fn ffn(config: &Config) -> usize {
    let stated = config.size(config.either("intermediate_size", "block_ff_dim"), 12_288);
    let multiple = config.size("block_multiple_of", 256);
    match (
        config.flag("block_auto_adjust_ff_dim", true),
        config.nullable_number("block_ffn_dim_multiplier", 1.0),
    ) {
        (false, _) => stated,
        (true, None) => 2 * stated / 3,
        (true, Some(factor)) => {
            ((factor * (2 * stated / 3) as f64).min(1e9) as usize).next_multiple_of(multiple)
        }
    }
}

fn read(config: &Config) -> Described {
    config.ignore(INERT);
    let mut sizes = LFM2.blocks(config);
    sizes.norm.eps = config.number("norm_eps", 1e-5);
    sizes.mlp.ffn = ffn(config);
    // transformers reads no key for either.
    sizes.mlp.activation = Activation::Silu;
    sizes.attention.dropout = 0.0;
    let (positions, rope) = rope::read(config, LFM2.usual_rope(config, &sizes));
    let attention = SelfAttention::new(&sizes, Some(&rope)).with_head_norm(sizes.norm);
    let (taps, bias) = (config.size("conv_L_cache", 3), config.flag("conv_bias", false));
    let attends = config.layer_set("full_attn_idxs");
    let convolves = decoder::layers_of_type(config, sizes.layers, CONV, |layer| {
        attends.as_ref().is_some_and(|attends| !attends(layer))
    });

    let layer = |number: usize| {
        pre_norm_layer(
            sizes.norm,
            |x| {
                if convolves[number] {
                    short_convolution(x, sizes.width, taps, bias)
                } else {
                    attention.forward(x)
                }
            },
            |x| x.mlp("mlp", &sizes.mlp, sizes.width),
        )
    };
    let blocks = decoder::stack(
        &sizes,
        sizes.norm,
        |number| if convolves[number] { CONV } else { FULL },
        layer,
    );
    let mut decoder = LFM2.decoder(config, positions, blocks);
    decoder.tied_head = config.flag("tie_embedding", decoder.tied_head);
    let mut described = decoder::described(decoder, &LAYER);
    described.rename_tensors("model.norm", "model.embedding_norm");
    described
}

/// Only the older name that would override `tie_word_embeddings`.
fn write(model: &Model) -> Option<Value> {
    Some(json!({ "tie_embedding": model.decoder.tied_head }))
}
