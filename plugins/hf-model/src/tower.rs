//! What image encoders share, and those of CLIP and SigLIP. Idefics3's is SigLIP's with other defaults.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Connector, Mlp, MlpKind, Node, Norm, NormKind, PatchPositions,
    TensorRule, Vision,
};
use serde_json::{Value, json};

use crate::config::{Config, activation_name};
use crate::family::Described;
use crate::tensors::{renames, rules};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Clip,
    Siglip,
    Idefics3,
}

pub fn tensors(prefix: &str) -> Vec<TensorRule> {
    let outer = [
        ("embeddings.patch_embedding", "patches"),
        ("embeddings.class_embedding", "class_token"),
        ("embeddings.position_embedding", "positions"),
        // The misspelling is in every CLIP checkpoint.
        ("pre_layrnorm", "input_norm"),
        ("post_layernorm", "final_norm"),
    ];
    let block = [
        ("layer_norm1", "attention_norm"),
        ("self_attn.q_proj", "attention.query"),
        ("self_attn.k_proj", "attention.key"),
        ("self_attn.v_proj", "attention.value"),
        ("self_attn.out_proj", "attention.output"),
        ("layer_norm2", "mlp_norm"),
        ("mlp.fc1", "mlp.up"),
        ("mlp.fc2", "mlp.down"),
    ];
    let layers = format!("{prefix}encoder.layers.{{n}}.");
    rules(prefix, "vision.", &outer).chain(rules(&layers, "vision.blocks.{n}.", &block)).collect()
}

/// For a tower that takes pictures of any size. `explain` then costs one of 16 tokens a side.
pub fn of_any_size(patch_size: usize, merge: usize, blocks: Blocks) -> Vision {
    let mut vision =
        Vision::new(patch_size.saturating_mul(merge).saturating_mul(16), patch_size, blocks);
    vision.patch_positions = PatchPositions::None {};
    vision
}

pub fn connector(merge: usize, graph: Vec<Node>) -> Connector {
    let mut connector = Connector::default();
    connector.merge = merge;
    connector.graph = Some(graph);
    connector
}

/// The layers that are left out. `vision_feature_layer` counts the embeddings as output 0, or goes
/// back from the last layer as -1.
pub fn skipped_layers(config: &Config, layers: usize, usual: usize) -> usize {
    let layers = layers as i64;
    let skipped = |value: &Value| {
        let layer = value.as_i64()?;
        Some(if layer < 0 { -1 - layer } else { layers - layer })
            .filter(|skipped| (0..=layers).contains(skipped))
    };
    config
        .read("vision_feature_layer", "one of the tower's layers", skipped)
        .map_or(usual, |skipped| skipped as usize)
}

/// A tower on its own, or beside its text encoder.
pub fn read_alone(config: &Config, kind: Kind) -> Described {
    let Described { mut parts, mut stored, export, .. } = Described::default();
    stored.tensors = tensors("");
    stored.renames = renames([["vision_model.", ""]]);
    let unused =
        ["text_model", "logit_scale", "logit_bias", "text_projection", "visual_projection", "head"];
    stored.ignore.extend(unused.map(str::to_owned));
    parts.vision = Some(if config.text("model_type", "").ends_with("_vision_model") {
        read(config, kind)
    } else {
        config.ignore("text_config text_config_dict projection_dim logit_scale_init_value");
        read(&config.section(config.either("vision_config", "vision_config_dict")), kind)
    });
    Described::new(parts, stored, export)
}

pub fn read(config: &Config, kind: Kind) -> Vision {
    let (width, heads, patch, activation, eps) = match kind {
        Kind::Clip => (768, 12, 32, Activation::QuickGelu, 1e-5),
        Kind::Siglip => (768, 12, 16, Activation::GeluTanh, 1e-6),
        Kind::Idefics3 => (1152, 16, 32, Activation::GeluTanh, 1e-6),
    };
    config.require("num_channels", 3);
    // For the heads that are left off, for the processor, and what transformers never read.
    config.ignore("projection_dim vision_use_head size max_image_size dropout use_base_siglip");
    let width = config.size("hidden_size", width);
    let heads = config.size("num_attention_heads", heads);
    let mut norm = Norm::new(NormKind::Layer, config.number("layer_norm_eps", eps));
    let mut attention = Attention::new(heads, heads, width / heads);
    let mut mlp = Mlp::new(
        MlpKind::Plain,
        config.size("intermediate_size", 3072),
        config.activation("hidden_act", activation),
    );
    norm.bias = true;
    attention.qkv_bias = true;
    attention.output_bias = true;
    mlp.bias = true;
    attention.dropout = config.number("attention_dropout", 0.0);
    let blocks = Blocks::new(config.size("num_hidden_layers", 12), width, norm, attention, mlp);
    let mut vision =
        Vision::new(config.size("image_size", 224), config.size("patch_size", patch), blocks);
    let is_clip = kind == Kind::Clip;
    vision.class_token = is_clip;
    vision.input_norm = is_clip;
    vision.patch_bias = !is_clip;
    vision
}

pub fn written(vision: &Vision) -> Option<Value> {
    let Blocks { layers, width, norm, attention, mlp, .. } = &vision.blocks;
    let model_type = if vision.class_token { "clip_vision_model" } else { "siglip_vision_model" };
    Some(json!({
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": mlp.ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": attention.heads,
        "image_size": vision.image_size,
        "patch_size": vision.patch_size,
        "hidden_act": activation_name(mlp.activation)?,
        "layer_norm_eps": norm.eps,
        "attention_dropout": attention.dropout,
    }))
}
