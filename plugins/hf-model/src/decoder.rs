//! What the configs and the weights of Llama's many relatives share.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Graph, Mlp, MlpKind, Model, Node, Norm, NormKind,
    Normalization, Positions, TensorRule, nodes,
};
use serde_json::{Value, json};

use crate::config::{Config, activation_name};
use crate::family::Described;
use crate::rope::{self, FULL, SLIDING};
use crate::tensors::{renames, rules};

/// transformers reads none of these: they are left over from the trainers that made the models.
const INERT: &str = "is_llama_config rope_interleaved neftune_noise_alpha perceiver_config pixel_shuffle_factor \
    qk_layer_norms use_resampler use_mrope seq_length bias dual_chunk_attention_config";
/// Each is read where the family has the feature, and transformers passes over it in the others.
const OF_SOME_FAMILIES: &str =
    "attention_bias mlp_bias sliding_window use_sliding_window max_window_layers layer_types";

/// The host refuses so many layers, and a list of more might not fit here.
pub const MOST_LAYERS: usize = 1 << 13;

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

    /// The same with `attention_bias` on all four projections.
    pub fn biased_blocks(&self, config: &Config, usual: bool) -> Blocks {
        let mut blocks = self.blocks(config);
        blocks.attention.qkv_bias = config.flag("attention_bias", usual);
        blocks.attention.output_bias = blocks.attention.qkv_bias;
        blocks
    }

    pub fn usual_rope(&self, config: &Config, sizes: &Blocks) -> rope::Usual {
        rope::Usual::new(self.rope_base, sizes.attention.head_dim, self.max_len(config))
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
        let (positions, _) = rope::read(config, self.usual_rope(config, &blocks));
        described(self.decoder(config, positions, blocks), &[])
    }
}

/// The stored name of each node of Llama's layer.
const LAYER: [(&str, &str); 9] = [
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

pub const QK_NORMS: [(&str, &str); 2] =
    [("self_attn.q_norm", "attention.query_norm"), ("self_attn.k_norm", "attention.key_norm")];

pub fn layer_rules(pairs: &[(&str, &str)]) -> impl Iterator<Item = TensorRule> {
    rules("model.layers.{n}.", "decoder.blocks.{n}.", pairs)
}

/// `layer` pairs stored names with nodes, where Llama has no such node or another name for it.
pub fn described(decoder: Decoder, layer: &[(&str, &str)]) -> Described {
    let Described { mut parts, mut stored, export, .. } = Described::default();
    parts.decoder = Some(decoder);
    let is_kept = |(_, node): &(&str, &str)| layer.iter().all(|(_, own)| own != node);
    let usual = Vec::from_iter(LAYER.into_iter().filter(is_kept));
    stored.tensors =
        rules("model.", "decoder.", &[("embed_tokens", "embedding"), ("norm", "final_norm")])
            .chain(layer_rules(&usual))
            .chain(layer_rules(layer))
            .chain(rules("", "decoder.", &[("lm_head", "head")]))
            .collect();
    stored.renames = renames([["model.", "model."], ["lm_head.", "lm_head."], ["", "model."]]);
    // Some files hold a copy of a tied head.
    stored.ignore.push("lm_head".to_owned());
    Described::new(parts, stored, export)
}

/// For each layer, whether it is of the type `special` instead of [`FULL`]. `usually` decides where
/// the config does not list them.
pub fn layers_of_type(
    config: &Config,
    layers: usize,
    special: &str,
    usually: impl Fn(usize) -> bool,
) -> Vec<bool> {
    let listed = |list: &Value| {
        let known = |name: &Value| (name == special || name == FULL).then(|| name == special);
        list.as_array().filter(|list| list.len() == layers)?.iter().map(known).collect()
    };
    let expected = format!("{special} or {FULL} for each of the {layers} layers");
    config
        .read("layer_types", &expected, listed)
        .unwrap_or_else(|| (0..layers.min(MOST_LAYERS)).map(usually).collect())
}

/// For each layer, its window. Without a `window`, none may slide.
pub fn windows(
    config: &Config,
    layers: usize,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Vec<Option<usize>> {
    let sliding =
        layers_of_type(config, layers, SLIDING, |layer| window.is_some() && slides(layer));
    if window.is_none() && sliding.contains(&true) {
        config.refuse(
            "layer_types",
            "a sliding layer needs a `sliding_window`, and in some families `use_sliding_window`",
        );
    }
    sliding.into_iter().map(|slides| window.filter(|_| slides)).collect()
}

pub fn attention_type(window: Option<usize>) -> &'static str {
    if window.is_some() { SLIDING } else { FULL }
}

/// The layers, and a final norm. Both functions take a layer's number, and layers of one `kind`
/// must have the same nodes.
pub fn stack<Kind: AsRef<str>>(
    sizes: &Blocks,
    final_norm: impl Into<Normalization>,
    kind: impl Fn(usize) -> Kind,
    layer: impl Fn(usize) -> Vec<Node>,
) -> Blocks {
    let mut graph = Graph::default();
    for number in 0..sizes.layers.min(MOST_LAYERS) {
        graph.push_layer(kind(number).as_ref(), || layer(number));
    }
    graph.after = nodes(|x| x.norm("final_norm", final_norm));
    Blocks::of_graph(sizes.layers, sizes.width, graph)
}

/// Says what is done to the embeddings of a [`stack`].
pub fn with_before(mut blocks: Blocks, before: Vec<Node>) -> Blocks {
    blocks.graph.get_or_insert_default().before = before;
    blocks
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
    let sliding = layers_of_type(config, layers, SLIDING, slides);
    if window.is_some() && sliding.contains(&true) && sliding.contains(&false) {
        let key = if config.has("layer_types") { "layer_types" } else { "use_sliding_window" };
        config.refuse(key, "all layers must have the same window");
    }
    window.filter(|_| sliding.contains(&true))
}
