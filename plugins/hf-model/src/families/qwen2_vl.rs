//! Qwen2-VL. The tower takes a picture at its own size, with RoPE by row and column, and an MLP
//! merges squares of patches. The decoder is Qwen2's, with multi-axis RoPE.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{
    Activation, Axis, Blocks, Connector, Export, Graph, Heads, Linear, Mlp, MlpKind, Node, Norm,
    NormKind, Rope, Tensor, TensorRule, Vision, nodes,
};
use serde_json::{Value, json};

use super::qwen2::{self, QWEN2};
use crate::branches::pre_norm_layer;
use crate::config::Config;
use crate::decoder::{self, Defaults};
use crate::family::{Described, Family};
use crate::tensors::{renames, rules};
use crate::{processor, rope, tower};

pub const FAMILY: Family = Family::multimodal(
    &["qwen2_vl"],
    "Qwen2VLForConditionalGeneration",
    read,
    |request, config, export| complete_for("Qwen2VLProcessor", request, config, export),
);

const QWEN2_VL: Defaults = Defaults {
    vocab_size: 152_064,
    width: 8192,
    layers: 80,
    heads: 64,
    kv_heads: Some(8),
    ffn: 29_568,
    eps: 1e-5,
    rope_base: 1e6,
    ..QWEN2
};
/// transformers 4 wrote them beside `text_config` too, where they count for nothing.
const TEXT_KEYS: &str = "attention_dropout hidden_act hidden_size intermediate_size layer_types max_position_embeddings \
    max_window_layers num_attention_heads num_hidden_layers num_key_value_heads rms_norm_eps rope_parameters \
    rope_scaling rope_theta sliding_window use_sliding_window";
pub(super) const MERGER: [(&str, &str); 3] =
    [("ln_q", "norm"), ("mlp.0", "hidden"), ("mlp.2", "output")];

/// What the towers of all Qwen models share.
pub(super) struct Tower {
    pub width: usize,
    pub merge: usize,
    pub layers: usize,
    pub norm: Norm,
    heads: usize,
    patch_size: usize,
    frames: usize,
    rope: Rope,
}

impl Tower {
    pub fn read(
        config: &Config,
        width: usize,
        kind: NormKind,
        [layers, patch_size]: [usize; 2],
    ) -> Self {
        config.require("in_channels", 3);
        // Older names, which transformers does not read.
        config.ignore("in_chans spatial_patch_size");
        let heads = config.size(config.either("num_heads", "num_attention_heads"), 16);
        let (base, pairs) = (rope::tower_base(config, 1e4), width / heads / 4);
        let mut norm = Norm::new(kind, 1e-6);
        norm.bias = kind == NormKind::Layer;
        Self {
            width,
            merge: config.count("spatial_merge_size", 2).max(1),
            layers: config.size(config.either("depth", "num_hidden_layers"), layers),
            norm,
            heads,
            patch_size: config.size("patch_size", patch_size),
            frames: config.size("temporal_patch_size", 2),
            rope: Rope::axial(
                [Axis::Row, Axis::Column]
                    .into_iter()
                    .flat_map(|axis| rope::along(axis, base, pairs)),
            ),
        }
    }

    pub fn token_side(&self) -> usize {
        self.patch_size.saturating_mul(self.merge)
    }

    fn attend<'a>(&self, x: Tensor<'a>, window: Option<usize>) -> Tensor<'a> {
        let joined =
            x.linear("attention.query_key_value", Linear::new(3 * self.width).with_bias(true));
        let [q, k, v] = joined.split(1, [self.width; 3]);
        let heads = Heads::new(self.heads, self.heads).with_window(window);
        let mixed = q.rope(&self.rope).attention("attention", k.rope(&self.rope), v, heads);
        mixed.linear("attention.output", Linear::residual(self.width).with_bias(true))
    }

    /// `window` takes a layer's number.
    pub fn vision(&self, mut mlp: Mlp, window: impl Fn(usize) -> Option<usize>) -> Vision {
        mlp.bias = true;
        let mut graph = Graph::default();
        for window in (0..self.layers.min(decoder::MOST_LAYERS)).map(window) {
            graph.push_layer(decoder::attention_type(window), || {
                pre_norm_layer(
                    self.norm,
                    |x| self.attend(x, window),
                    |x| x.mlp("mlp", &mlp, self.width),
                )
            });
        }
        let mut vision = tower::of_any_size(
            self.patch_size,
            self.merge,
            Blocks::of_graph(self.layers, self.width, graph),
        );
        vision.frames = Some(self.frames);
        vision
    }

    /// Of the squares' joined rows.
    pub fn project<'a>(&self, x: Tensor<'a>, prefix: &str, outputs: usize) -> Tensor<'a> {
        let inner = Linear::new(self.width.saturating_mul(self.merge.pow(2))).with_bias(true);
        let x = x.linear(&format!("{prefix}hidden"), inner).activation(Activation::Gelu);
        x.linear(&format!("{prefix}output"), Linear::new(outputs).with_bias(true))
    }

    pub fn merger(&self, outputs: usize) -> Vec<Node> {
        nodes(|x| self.project(x.norm("norm", self.norm).merge(), "", outputs))
    }
}

/// `mlp` and `merger` pair stored names with nodes.
pub(super) fn tensors(
    prefix: &str,
    mlp: &[(&str, &str)],
    merger: &[(&str, &str)],
) -> Vec<TensorRule> {
    let layer = [
        ("norm1", "attention_norm"),
        ("attn.qkv", "attention.query_key_value"),
        ("attn.proj", "attention.output"),
        ("norm2", "mlp_norm"),
    ];
    rules(prefix, "vision.", &[("patch_embed.proj", "patches"), ("pos_embed", "positions")])
        .chain(rules(&format!("{prefix}blocks.{{n}}."), "vision.blocks.{n}.", &layer))
        .chain(rules(&format!("{prefix}blocks.{{n}}.mlp."), "vision.blocks.{n}.mlp.", mlp))
        .chain(rules(&format!("{prefix}merger."), "connector.", merger))
        .collect()
}

/// How many pairs go by time, by row and by column.
pub(super) fn mrope_section(text: &Config, usual: [usize; 3]) -> [usize; 3] {
    let three = |list: &Value| serde_json::from_value::<[u16; 3]>(list.clone()).ok();
    let stated = text.section(rope::key(text)).read("mrope_section", "three whole numbers", three);
    stated.map_or(usual, |counts| counts.map(usize::from))
}

fn language_model(text: &Config) -> Described {
    let blocks = qwen2::blocks(text, &QWEN2_VL, 80);
    let usual = rope::Usual { default_alias: Some("mrope"), ..QWEN2_VL.usual_rope(text, &blocks) };
    let mut decoder = QWEN2_VL.decoder(text, rope::read(text, usual).0, blocks);
    decoder.family = Some("qwen2".to_owned());
    decoder::described(decoder, &[])
}

/// With the language model, whose keys older configs have at the top.
pub(super) fn joined(
    config: &Config,
    vision: Vision,
    mut connector: Connector,
    tensors: Vec<TensorRule>,
) -> Described {
    let section = config.has("text_config").then(|| config.section("text_config"));
    section.iter().for_each(|_| config.ignore(TEXT_KEYS));
    let text = section.as_ref().unwrap_or(config);
    let counts = mrope_section(text, [16, 24, 24]);
    let runs = [Axis::Time, Axis::Row, Axis::Column].into_iter().zip(counts);
    connector.rope_axes = runs.flat_map(|(axis, count)| std::iter::repeat_n(axis, count)).collect();

    let mut described = language_model(text);
    described.tie_head([config, text].iter().any(|own| own.flag("tie_word_embeddings", false)));
    described.stored.renames =
        renames([["model.language_model.", "model."], ["model.visual.", "visual."]]);
    described.export.module_renames =
        renames([["model.", "model.language_model."], ["visual.", "model.visual."]]);
    described.with_tower(vision, connector, tensors)
}

fn read(config: &Config) -> Described {
    let own = config.section("vision_config");
    let tower = Tower::read(&own, own.size("embed_dim", 1280), NormKind::Layer, [32, 14]);
    let ffn = (tower.width as f64 * own.number("mlp_ratio", 4.0)) as usize;
    let mlp = Mlp::new(MlpKind::Plain, ffn, own.activation("hidden_act", Activation::QuickGelu));
    let connector = tower::connector(tower.merge, tower.merger(own.size("hidden_size", 3584)));
    let tensors = tensors("visual.", &[("fc1", "up"), ("fc2", "down")], &MERGER);
    joined(config, tower.vision(mlp, |_| None), connector, tensors)
}

pub(super) fn complete_for(
    class: &str,
    request: &ExportRequest,
    config: &mut Value,
    export: &mut Export,
) -> Option<()> {
    config["image_token_id"] = processor::export(request, export, class, json!({}))?.into();
    Some(())
}
