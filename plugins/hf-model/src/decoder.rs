//! What the configs and the weights of Llama's many relatives share.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Graph, Mlp, MlpKind, Model, Node, Norm, NormKind,
    Normalization, Positions, TensorRule, nodes,
};
use serde_json::{Value, json};

use crate::config::{Config, activation_name};
use crate::family::Described;
use crate::rope;
use crate::tensors::{renames, rules};

/// transformers reads none of these: they are left over from the trainers that made the models.
const INERT: &str = "is_llama_config rope_interleaved neftune_noise_alpha perceiver_config pixel_shuffle_factor \
    qk_layer_norms use_resampler use_mrope seq_length bias dual_chunk_attention_config";
/// Each is read where the family has the feature, and transformers passes over it in the others.
const OF_SOME_FAMILIES: &str =
    "attention_bias mlp_bias sliding_window use_sliding_window max_window_layers layer_types";

pub const SLIDING: &str = "sliding_attention";
pub const FULL: &str = "full_attention";

/// Those of a family's class in transformers.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub vocab_size: usize,
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// As many as `heads` without it.
    pub kv_heads: Option<usize>,
    /// The width over the heads without it.
    pub head_dim: Option<usize>,
    pub ffn: usize,
    /// With its key.
    pub activation: (&'static str, Activation),
    pub eps: f64,
    pub max_len: usize,
    pub rope_base: f64,
    pub tied_head: bool,
    pub padding_id: Option<u32>,
}

pub const LLAMA: Defaults = Defaults {
    vocab_size: 32_000,
    width: 4096,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    ffn: 11_008,
    activation: ("hidden_act", Activation::Silu),
    eps: 1e-6,
    max_len: 2048,
    rope_base: 1e4,
    tied_head: false,
    padding_id: None,
};

impl Defaults {
    pub fn max_len(&self, config: &Config) -> usize {
        config.size("max_position_embeddings", self.max_len)
    }

    /// RMSNorm, attention without biases, and a gated MLP.
    pub fn blocks(&self, config: &Config) -> Blocks {
        config.require("is_causal", true);
        config.ignore(INERT);
        config.ignore(OF_SOME_FAMILIES);
        let width = config.size("hidden_size", self.width);
        let heads = config.size("num_attention_heads", self.heads);
        let kv_heads = config.nullable_size("num_key_value_heads", self.kv_heads);
        let head_dim = config.size("head_dim", self.head_dim.unwrap_or(width / heads));
        let mut attention = Attention::new(heads, kv_heads.unwrap_or(heads), head_dim);
        attention.dropout = config.number("attention_dropout", 0.0);
        let activation = config.activation(self.activation.0, self.activation.1);
        let mlp = Mlp::new(MlpKind::Gated, config.size("intermediate_size", self.ffn), activation);
        let norm = Norm::new(NormKind::Rms, config.number("rms_norm_eps", self.eps));
        Blocks::new(config.size("num_hidden_layers", self.layers), width, norm, attention, mlp)
    }

    pub fn positions(&self, config: &Config) -> Positions {
        rope::positions(config, self.rope_base, self.max_len(config))
    }

    pub fn decoder(&self, config: &Config, positions: Positions, blocks: Blocks) -> Decoder {
        let mut decoder =
            Decoder::new(config.size("vocab_size", self.vocab_size), positions, blocks);
        decoder.tied_head = config.flag("tie_word_embeddings", self.tied_head);
        let stated = |id: &Value| id.as_u64()?.try_into().ok();
        decoder.padding_id = config.get("pad_token_id").map_or(self.padding_id, stated);
        decoder.family = Some(config.text("model_type", "llama").to_owned());
        decoder
    }

    /// A whole model of these blocks, under Llama's names.
    pub fn described(&self, config: &Config, blocks: Blocks) -> Described {
        described(self.decoder(config, self.positions(config), blocks), &LAYER)
    }
}

/// The stored name of each node of Llama's layer.
pub const LAYER: [(&str, &str); 9] = [
    ("input_layernorm", "attention_norm"),
    ("self_attn.q_proj", "attention.query"),
    ("self_attn.k_proj", "attention.key"),
    ("self_attn.v_proj", "attention.value"),
    ("self_attn.o_proj", "attention.output"),
    ("post_attention_layernorm", "mlp_norm"),
    ("mlp.gate_proj", "mlp.gate"),
    ("mlp.up_proj", "mlp.up"),
    ("mlp.down_proj", "mlp.down"),
];

pub fn layer_rules(pairs: &[(&str, &str)]) -> impl Iterator<Item = TensorRule> {
    rules("model.layers.{n}.", "decoder.blocks.{n}.", pairs)
}

/// `layer` pairs the stored names in a layer with its nodes.
pub fn described(decoder: Decoder, layer: &[(&str, &str)]) -> Described {
    let Described { mut parts, mut stored, export } = Described::default();
    parts.decoder = Some(decoder);
    stored.tensors =
        rules("model.", "decoder.", &[("embed_tokens", "embedding"), ("norm", "final_norm")])
            .chain(layer_rules(layer))
            .chain(rules("", "decoder.", &[("lm_head", "head")]))
            .collect();
    stored.renames = renames([["model.", "model."], ["lm_head.", "lm_head."], ["", "model."]]);
    // Some files hold a copy of a tied head.
    stored.ignore.push("lm_head".to_owned());
    Described { parts, stored, export }
}

/// For each layer, [`SLIDING`] or [`FULL`]. `slides` decides where the config does not list them.
pub fn layer_types(
    config: &Config,
    layers: usize,
    slides: impl Fn(usize) -> bool,
) -> Vec<&'static str> {
    let listed = |list: &Value| {
        let known = |name: &Value| [SLIDING, FULL].into_iter().find(|known| name == known);
        list.as_array().filter(|list| list.len() == layers)?.iter().map(known).collect()
    };
    let usual = |layer| if slides(layer) { SLIDING } else { FULL };
    let expected = format!("{SLIDING} or {FULL} for each of the {layers} layers");
    // The host refuses so many layers, and a list of them might not fit here.
    let count = layers.min(1 << 13);
    config.read("layer_types", &expected, listed).unwrap_or_else(|| (0..count).map(usual).collect())
}

/// Layers of the kinds in `order`, and a final norm.
pub fn graph(
    order: &[&str],
    layer: impl Fn(&str) -> Vec<Node>,
    final_norm: impl Into<Normalization>,
) -> Graph {
    let mut graph = Graph::default();
    order.iter().for_each(|kind| graph.push_layer(kind, || layer(kind)));
    graph.after = nodes(|x| x.norm("final_norm", final_norm));
    graph
}

/// The keys that all of them have, with the family's `own`.
pub fn written(model: &Model, own: Value) -> Option<Value> {
    let Decoder { vocab_size, positions, blocks, padding_id, tied_head, .. } = &model.decoder;
    let Positions::Rope { base, max_len, scaling, .. } = *positions else { return None };
    let mut config = json!({
        "vocab_size": vocab_size,
        "hidden_size": blocks.width,
        "intermediate_size": blocks.mlp.ffn,
        "num_hidden_layers": blocks.layers,
        "num_attention_heads": blocks.attention.heads,
        "num_key_value_heads": blocks.attention.kv_heads,
        "head_dim": blocks.attention.head_dim,
        "hidden_act": activation_name(blocks.mlp.activation)?,
        "rms_norm_eps": blocks.norm.eps,
        "attention_dropout": blocks.attention.dropout,
        "rope_theta": base,
        "rope_scaling": scaling.map(rope::written),
        "pad_token_id": padding_id,
        "tie_word_embeddings": tied_head,
    });
    let fields = config.as_object_mut()?;
    fields.extend(max_len.map(|length| ("max_position_embeddings".to_owned(), length.into())));
    fields.extend(own.as_object()?.clone());
    Some(config)
}

/// The window of a family whose layers must all be alike.
pub fn common_window(
    config: &Config,
    layers: usize,
    slides: impl Fn(usize) -> bool,
) -> Option<usize> {
    let window = config.nullable_size("sliding_window", Some(4096));
    let types = layer_types(config, layers, slides);
    if window.is_some() && types.contains(&SLIDING) && types.contains(&FULL) {
        let key = if config.has("layer_types") { "layer_types" } else { "use_sliding_window" };
        config.refuse(key, "all layers must have the same window");
    }
    window.filter(|_| types.contains(&SLIDING))
}
