//! Mistral 3: Pixtral's tower, which is Llama's layer with RoPE by row and column, a learned merge
//! of each square of patches, and an MLP.

use std::sync::LazyLock;

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{
    Activation, Attention, Axis, Blocks, Export, Graph, Linear, Mlp, MlpKind, Norm, NormKind,
    Normalization, Rope, Tensor, Vision, nodes,
};
use serde_json::{Value, json};

use super::llava_language_model;
use crate::branches::{SelfAttention, pre_norm_layer};
use crate::config::Config;
use crate::family::{Described, Family};
use crate::tensors::rules;
use crate::{processor, rope, tower};

pub const FAMILY: Family =
    Family::multimodal(&["mistral3"], "Mistral3ForConditionalGeneration", read, complete);

static PIXTRAL: LazyLock<Value> = LazyLock::new(|| json!({ "patch_size": 14 }));

const LAYER: [(&str, &str); 9] = [
    ("attention_norm", "attention_norm"),
    ("attention.q_proj", "attention.query"),
    ("attention.k_proj", "attention.key"),
    ("attention.v_proj", "attention.value"),
    ("attention.o_proj", "attention.output"),
    ("ffn_norm", "mlp_norm"),
    ("feed_forward.gate_proj", "mlp.gate"),
    ("feed_forward.up_proj", "mlp.up"),
    ("feed_forward.down_proj", "mlp.down"),
];
const PROJECTOR: [(&str, &str); 4] = [
    ("norm", "norm"),
    ("patch_merger.merging_layer", "merger"),
    ("linear_1", "hidden"),
    ("linear_2", "output"),
];

/// The rows take the even ones of a head's frequencies, and the columns the odd ones.
fn axial_rope(base: f64, head_dim: usize) -> Rope {
    let every_other = |(first, axis)| rope::along(axis, base, head_dim / 2).skip(first).step_by(2);
    Rope::axial([(0, Axis::Row), (1, Axis::Column)].into_iter().flat_map(every_other))
}

fn pixtral(config: &Config, merge: usize) -> Vision {
    config.require("model_type", "pixtral");
    config.require("num_channels", 3);
    // The processor limits the size, and transformers works a head's width out.
    config.ignore("image_size head_dim");
    let (width, heads) = (config.size("hidden_size", 1024), config.size("num_attention_heads", 16));
    let mut attention = Attention::new(heads, heads, width / heads);
    attention.dropout = config.number("attention_dropout", 0.0);
    let mlp = Mlp::new(
        MlpKind::Gated,
        config.size("intermediate_size", 4096),
        config.activation("hidden_act", Activation::Gelu),
    );
    let sizes = Blocks::new(
        config.size("num_hidden_layers", 24),
        width,
        Norm::new(NormKind::Rms, 1e-5),
        attention,
        mlp,
    );
    let attention =
        SelfAttention::new(&sizes, Some(&axial_rope(rope::tower_base(config, 1e4), width / heads)));

    let mut graph = Graph::repeating(pre_norm_layer(
        sizes.norm,
        |x| attention.forward(x),
        |x| x.mlp("mlp", &sizes.mlp, width),
    ));
    graph.before = nodes(|x| x.norm("input_norm", sizes.norm));
    tower::of_any_size(
        config.size("patch_size", 16),
        merge,
        Blocks::of_graph(sizes.layers, width, graph),
    )
}

/// Each square's numbers, channel by channel.
fn unfolded(x: Tensor, merge: usize, width: usize) -> Tensor {
    if merge == 1 {
        return x;
    }
    let squares = x.merge();
    let patches = Vec::from_iter(
        (0..merge.min(8).pow(2)).map(|n| squares.slice(1, n * width..(n + 1) * width)),
    );
    patches[0].join(width, &patches[1..])
}

fn read(config: &Config) -> Described {
    config.ignore("image_token_index");
    if !config.has("text_config") {
        config.refuse("text_config", "it must describe the language model");
    }
    let mut described = llava_language_model(config, "mistral", "vision_tower.");
    described.tie_head(config.flag("tie_word_embeddings", true));
    let merge = config.size("spatial_merge_size", 2);
    let mut vision = pixtral(&config.section_or("vision_config", &PIXTRAL), merge);
    vision.features.skipped_layers = tower::skipped_layers(config, vision.blocks.layers, 0);

    let text = config.section("text_config");
    let usual_eps = if text.text("model_type", "") == "ministral3" { 1e-5 } else { 1e-6 };
    let norm = Normalization::rms(text.number("rms_norm_eps", usual_eps));
    let outputs = described.parts.decoder.as_ref().map_or(1, |decoder| decoder.blocks.width);
    let projection =
        Linear::new(outputs).with_bias(config.flag("multimodal_projector_bias", false));
    let (width, activation) =
        (vision.blocks.width, config.activation("projector_hidden_act", Activation::Gelu));
    let graph = nodes(|x| {
        let merged = unfolded(x.norm("norm", norm), merge, width).linear("merger", width);
        merged.linear("hidden", projection).activation(activation).linear("output", projection)
    });
    let tensors =
        rules("vision_tower.", "vision.", &[("patch_conv", "patches"), ("ln_pre", "input_norm")])
            .chain(rules("vision_tower.transformer.layers.{n}.", "vision.blocks.{n}.", &LAYER))
            .chain(rules("multi_modal_projector.", "connector.", &PROJECTOR));
    described.with_tower(vision, tower::connector(merge, graph), tensors)
}

fn complete(request: &ExportRequest, config: &mut Value, export: &mut Export) -> Option<()> {
    let (vision, connector) =
        request.export.vision.as_ref().zip(request.export.connector.as_ref())?;
    let facts = json!({ "patch_size": vision.patch_size, "spatial_merge_size": connector.merge });
    processor::set_token_index(
        config,
        processor::export(request, export, "PixtralProcessor", facts)?,
    )
}
