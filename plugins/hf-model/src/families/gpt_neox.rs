//! GPT-NeoX and Pythia: LayerNorm, biases, RoPE on a part of each head, and branches side by side.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Linear, Mlp, MlpKind, Node, Norm, NormKind, TensorRule,
    nodes,
};

use crate::branches::SelfAttention;
use crate::config::Config;
use crate::decoder;
use crate::family::{Described, Family};
use crate::rope::{self, Usual};
use crate::tensors::{renames, rules};

pub const FAMILY: Family = Family::new(&["gpt_neox"], Some("GPTNeoXForCausalLM"), read);

fn tensors() -> Vec<TensorRule> {
    let layer = [
        ("input_layernorm", "attention_norm"),
        ("attention.query_key_value", "attention.query_key_value"),
        ("attention.dense", "attention.output"),
        ("post_attention_layernorm", "mlp_norm"),
        ("mlp.dense_h_to_4h", "mlp.up"),
        ("mlp.dense_4h_to_h", "mlp.down"),
    ];
    let outer = [
        ("gpt_neox.embed_in", "embedding"),
        ("gpt_neox.final_layer_norm", "final_norm"),
        ("embed_out", "head"),
    ];
    rules("", "decoder.", &outer)
        .chain(rules("gpt_neox.layers.{n}.", "decoder.blocks.{n}.", &layer))
        .collect()
}

fn layer(sizes: &Blocks, attention: &SelfAttention, is_parallel: bool) -> Vec<Node> {
    let Blocks { width, norm, residual_dropout: dropout, .. } = *sizes;
    let Attention { heads, head_dim, qkv_bias, .. } = sizes.attention;
    nodes(|x| {
        let joined = Linear::new(3 * width).with_bias(qkv_bias);
        let [q, k, v] = x
            .norm("attention_norm", norm)
            .linear("attention.query_key_value", joined)
            .split(heads, [head_dim; 3]);
        let mixed = attention.placed(q, "query").attention(
            "attention",
            attention.placed(k, "key"),
            v,
            attention.heads,
        );
        let attended = x + attention.output(mixed).dropout("attention.dropout", dropout);

        let normed = if is_parallel { x } else { attended }.norm("mlp_norm", norm);
        attended + normed.mlp("mlp", &sizes.mlp, width).dropout("mlp.dropout", dropout)
    })
}

fn sizes(config: &Config) -> Blocks {
    let width = config.size("hidden_size", 6144);
    let heads = config.size("num_attention_heads", 64);
    if !width.is_multiple_of(heads) {
        config.refuse("num_attention_heads", "it must divide `hidden_size`");
    }
    let mut norm = Norm::new(NormKind::Layer, config.number("layer_norm_eps", 1e-5));
    let mut attention = Attention::new(heads, heads, width / heads);
    let mut mlp = Mlp::new(
        MlpKind::Plain,
        config.size("intermediate_size", 24_576),
        config.activation("hidden_act", Activation::Gelu),
    );
    norm.bias = true;
    mlp.bias = true;
    attention.qkv_bias = config.flag("attention_bias", true);
    attention.output_bias = attention.qkv_bias;
    attention.dropout = config.number("attention_dropout", 0.0);
    let mut sizes = Blocks::new(config.size("num_hidden_layers", 44), width, norm, attention, mlp);
    sizes.residual_dropout = config.number("hidden_dropout", 0.0);
    sizes
}

fn read(config: &Config) -> Described {
    config.require("is_causal", true);
    // transformers reads other names for these.
    config.ignore(
        "rope_theta partial_rotary_factor attention_probs_dropout_prob hidden_dropout_prob",
    );
    let sizes = sizes(config);
    let max_len = config.size("max_position_embeddings", 2048);
    let usual =
        Usual::new(config.number("rotary_emb_base", 1e4), sizes.attention.head_dim, max_len);
    let rope = rope::read_section(
        &config.section(rope::key(config)),
        usual.partial(config.number("rotary_pct", 0.25)),
    );
    let (positions, rope) = rope::shared(rope, max_len);
    let attention = SelfAttention::new(&sizes, Some(&rope));
    let is_parallel = config.flag("use_parallel_residual", true);
    let blocks =
        decoder::stack(&sizes, sizes.norm, |_| "layer", |_| layer(&sizes, &attention, is_parallel));

    let Described { mut parts, mut stored, mut export, .. } = Described::default();
    let decoder =
        parts.decoder.insert(Decoder::new(config.size("vocab_size", 50_432), positions, blocks));
    decoder.embedding_dropout = sizes.residual_dropout;
    decoder.tied_head = config.flag("tie_word_embeddings", false);
    stored.tensors = tensors();
    stored.renames = renames([
        ["gpt_neox.", "gpt_neox."],
        ["embed_out.", "embed_out."],
        ["lm_head.", "embed_out."],
        ["", "gpt_neox."],
    ]);
    stored.ignore =
        ["*.attention.bias", "*.attention.masked_bias", "embed_out"].map(str::to_owned).into();
    export.module_renames = renames([["embed_out", "lm_head"]]);
    Described::new(parts, stored, export)
}
