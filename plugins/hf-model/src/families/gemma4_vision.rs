//! Gemma 4 whole. The tower has the text model's sandwich of norms, takes a picture in its own shape,
//! and may clamp what each projection takes and gives. The audio tower is carried.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{
    Activation, Axis, Bidirectional, Blocks, Connector, Export, Graph, Heads, Linear, Node,
    NormScale, Normalization, PatchPositions, Rope, Tensor, TensorRule, Vision, nodes,
};
use serde_json::{Value, json};

use super::gemma2::SANDWICH;
use super::language_model;
use crate::config::Config;
use crate::decoder::QK_NORMS;
use crate::family::{Described, Family};
use crate::tensors::rules;
use crate::{processor, rope, tower};

pub const FAMILY: Family =
    Family::multimodal(&["gemma4"], "Gemma4ForConditionalGeneration", read, complete);

const PROJECTIONS: [(&str, &str); 7] = [
    ("self_attn.q_proj", "attention.query"),
    ("self_attn.k_proj", "attention.key"),
    ("self_attn.v_proj", "attention.value"),
    ("self_attn.o_proj", "attention.output"),
    ("mlp.gate_proj", "mlp.gate"),
    ("mlp.up_proj", "mlp.up"),
    ("mlp.down_proj", "mlp.down"),
];
const IN_A_PROJECTION: [(&str, &str); 5] = [
    (".linear", ""),
    (".input_min", "_input.min"),
    (".input_max", "_input.max"),
    (".output_min", "_output.min"),
    (".output_max", "_output.max"),
];
const OUTER: [(&str, &str); 5] = [
    ("vision_tower.patch_embedder.input_proj", "vision.patches"),
    ("vision_tower.patch_embedder.position_embedding_table", "vision.positions.weight"),
    ("vision_tower.std_bias", "connector.standardize.bias"),
    ("vision_tower.std_scale", "connector.standardize.scale"),
    ("embed_vision.embedding_projection", "connector.output"),
];

struct Tower {
    width: usize,
    ffn: usize,
    activation: Activation,
    heads: Heads,
    head_dim: usize,
    norm: Normalization,
    /// For the two halves of a head.
    ropes: [Rope; 2],
    is_clamped: bool,
}

impl Tower {
    fn read(config: &Config) -> Self {
        // transformers reads none of these here.
        config
            .ignore("attention_bias default_output_length global_head_dim max_position_embeddings");
        let mut heads = Heads::new(
            config.count("num_attention_heads", 12),
            config.count("num_key_value_heads", 12),
        )
        .with_scale(1.0);
        heads.dropout = config.number("attention_dropout", 0.0);
        let (head_dim, base) = (config.count("head_dim", 64), rope::tower_base(config, 100.0));
        Self {
            width: config.size("hidden_size", 768),
            ffn: config.size("intermediate_size", 3072),
            activation: config.activation("hidden_activation", Activation::GeluTanh),
            heads,
            head_dim,
            norm: Normalization::rms(config.number("rms_norm_eps", 1e-6)),
            ropes: [Axis::Column, Axis::Row]
                .map(|axis| Rope::axial(rope::along(axis, base, head_dim / 4))),
            is_clamped: config.flag("use_clipped_linears", false),
        }
    }

    fn project<'a>(&self, x: Tensor<'a>, name: &str, linear: impl Into<Linear>) -> Tensor<'a> {
        let clamped = |x: Tensor<'a>, side: &str| {
            if self.is_clamped { x.clamp(&format!("{name}_{side}")) } else { x }
        };
        clamped(clamped(x, "input").linear(name, linear), "output")
    }

    fn attend<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        let norm = self.norm.per_head(self.head_dim);
        let normed = |kind: &str, heads: usize, norm| {
            self.project(x, &format!("attention.{kind}"), heads * self.head_dim)
                .norm(&format!("attention.{kind}_norm"), norm)
        };
        let placed = |kind, heads| {
            let [first, second] = normed(kind, heads, norm).split(heads, [self.head_dim / 2; 2]);
            first.rope(&self.ropes[0]).join(heads, &[second.rope(&self.ropes[1])])
        };
        let Heads { heads, kv_heads, .. } = self.heads;
        let values = normed("value", kv_heads, norm.with_scale(NormScale::None));
        let mixed = placed("query", heads).attention(
            "attention",
            placed("key", kv_heads),
            values,
            self.heads,
        );
        self.project(mixed, "attention.output", Linear::residual(self.width))
    }

    fn layer(&self) -> Vec<Node> {
        nodes(|x| {
            let x = x + self
                .attend(x.norm("attention_norm", self.norm))
                .norm("attention_output_norm", self.norm);
            let normed = x.norm("mlp_norm", self.norm);
            let inner = self.project(normed, "mlp.gate", self.ffn).activation(self.activation)
                * self.project(normed, "mlp.up", self.ffn);
            x + self
                .project(inner, "mlp.down", Linear::residual(self.width))
                .norm("mlp_output_norm", self.norm)
        })
    }

    /// `outputs` is the decoder's width.
    fn parts(&self, config: &Config, outputs: usize) -> (Vision, Connector) {
        let merge = config.size("pooling_kernel_size", 3);
        let blocks = Blocks::of_graph(
            config.size("num_hidden_layers", 16),
            self.width,
            Graph::repeating(self.layer()),
        );
        let mut vision = tower::of_any_size(config.size("patch_size", 16), merge, blocks);
        vision.channels_last = true;
        vision.patch_positions = PatchPositions::ColumnsAndRows {
            max_len: config.size("position_embedding_size", 10_240),
        };

        let standardizes = config.flag("standardize", false);
        let graph = nodes(|x| {
            let x = x.mean().scale((self.width as f64).sqrt());
            let x = if standardizes { x.standardize("standardize") } else { x };
            let x = x.norm("norm", self.norm.with_scale(NormScale::None)).linear("output", outputs);
            // The layers' own inputs are made of these rows too, so they enter ahead of the embeddings' factor.
            x.scale((outputs as f64).sqrt().recip())
        });
        let mut connector = tower::connector(merge, graph);
        connector.enters_first = true;
        (vision, connector)
    }
}

fn tensors() -> Vec<TensorRule> {
    let (stored, own) = ("model.vision_tower.encoder.layers.{n}.", "vision.blocks.{n}.");
    let norms = [&[("input_layernorm", "attention_norm")][..], &SANDWICH, &QK_NORMS].concat();
    let mut tensors = Vec::from_iter(rules("model.", "", &OUTER).chain(rules(stored, own, &norms)));
    for (name, node) in PROJECTIONS {
        tensors.extend(rules(
            &format!("{stored}{name}"),
            &format!("{own}{node}"),
            &IN_A_PROJECTION,
        ));
    }
    tensors
}

fn read(config: &Config) -> Described {
    config.ignore("audio_config eoa_token_index vision_soft_tokens_per_image");
    let mut described = language_model(config, "gemma4_text", "model.language_model.", "");
    described.tie_head(config.flag("tie_word_embeddings", true));
    described.stored.carried.extend(["model.audio_tower", "model.embed_audio"].map(str::to_owned));
    let (Some(decoder), true) = (&described.parts.decoder, config.has("vision_config")) else {
        return Described { is_partial: true, ..described };
    };
    let own = config.section("vision_config");
    let (vision, mut connector) = Tower::read(&own).parts(&own, decoder.blocks.width);
    connector.lookup_id = decoder.padding_id;
    let is_bidirectional = config.section("text_config").has("use_bidirectional_attention");
    connector.bidirectional = is_bidirectional.then_some(Bidirectional::WindowedLayers);
    described.with_tower(vision, connector, tensors())
}

fn complete(request: &ExportRequest, config: &mut Value, export: &mut Export) -> Option<()> {
    config["image_token_id"] =
        processor::export(request, export, "Gemma4Processor", json!({}))?.into();
    Some(())
}
