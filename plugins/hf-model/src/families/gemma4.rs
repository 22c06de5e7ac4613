//! Gemma 4's text model. Full layers have wider heads, the last layers may reuse earlier keys and
//! values, each layer may get an input of its own, and experts may run beside the MLP.

use std::sync::LazyLock;

use recipec_sdk::schema::{
    Attention, Blocks, Experts, Linear, Mlp, MlpKind, Model, Node, NormScale, Normalization,
    Tensor, nodes,
};
use serde_json::{Value, json};

use super::gemma2::{GEMMA2, SANDWICH};
use crate::branches::{SelfAttention, joined, resized};
use crate::config::Config;
use crate::decoder::{self, Defaults, QK_NORMS};
use crate::experts;
use crate::family::{Described, Family};
use crate::rope::{self, FULL, SLIDING, Usual};
use crate::tensors::rules;

pub const FAMILY: Family =
    Family { write, ..Family::language_model(&["gemma4_text"], "Gemma4ForCausalLM", read) };

const GEMMA4: Defaults = Defaults { vocab_size: 262_144, layers: 30, max_len: 131_072, ..GEMMA2 };

static ROPES: LazyLock<Value> = LazyLock::new(
    || json!({ FULL: { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 } }),
);

const LAYER: [(&str, &str); 10] = [
    ("layer_scalar", "output_scale"),
    ("per_layer_input_gate", "layer_input.gate"),
    ("per_layer_projection", "layer_input.down"),
    ("post_per_layer_input_norm", "layer_input_norm"),
    ("router.scale", "mlp.router_scale.weight"),
    ("router.proj", "mlp.router"),
    ("router.per_expert_scale", "mlp.scales"),
    ("post_feedforward_layernorm_1", "shared_expert_output_norm"),
    ("pre_feedforward_layernorm_2", "experts_norm"),
    ("post_feedforward_layernorm_2", "experts_output_norm"),
];
const LAYER_INPUTS: [(&str, &str); 3] = [
    ("embed_tokens_per_layer", "layer_inputs.embedding"),
    ("per_layer_model_projection", "layer_inputs.projection"),
    ("per_layer_projection_norm", "layer_inputs.norm"),
];

struct Layer<'a> {
    sizes: &'a Blocks,
    /// [`FULL`] or [`SLIDING`].
    kind: &'static str,
    attention: &'a SelfAttention,
    keys_are_values: bool,
    reuses_keys: bool,
    mlp: Mlp,
    routed: Option<&'a Mlp>,
    /// 0 without one.
    input_width: usize,
}

impl Layer<'_> {
    fn norm(&self) -> Normalization {
        self.sizes.norm.into()
    }

    fn keys_and_values<'a>(&self, x: Tensor<'a>) -> [Tensor<'a>; 2] {
        let [keys_name, values_name] =
            ["keys", "values"].map(|what| format!("{}.{what}", self.kind));
        if self.reuses_keys {
            return [x.read(&keys_name), x.read(&values_name)];
        }
        let keys = x.keys("attention", &self.attention.sizes);
        let values = if self.keys_are_values { keys } else { self.attention.values(x) };
        let plain = self.norm().with_scale(NormScale::None).per_head(self.attention.sizes.head_dim);
        [
            self.attention.placed(keys, "key").named(&keys_name).publish(),
            values.norm(&values_name, plain).publish(),
        ]
    }

    fn feed_forward<'a>(&self, x: Tensor<'a>) -> Tensor<'a> {
        let (width, norm) = (self.sizes.width, self.norm());
        let dense = x.norm("mlp_norm", norm).mlp("mlp", &self.mlp, width);
        let Some((routed, experts)) = self.routed.and_then(|mlp| Some((mlp, mlp.experts?))) else {
            return dense;
        };
        let plain = x.norm("mlp.router_norm", norm.with_scale(NormScale::None));
        let logits = plain
            .weight("mlp.router_scale", &[width])
            .scale((width as f64).powf(-0.5))
            .linear("mlp.router", experts.count);
        let sparse = x.norm("experts_norm", norm).experts("mlp", logits, routed);
        dense.norm("shared_expert_output_norm", norm) + sparse.norm("experts_output_norm", norm)
    }

    fn nodes(&self) -> Vec<Node> {
        let (attention, norm) = (self.attention, self.norm());
        nodes(|x| {
            let normed = x.norm("attention_norm", norm);
            let [keys, values] = self.keys_and_values(normed);
            let branch = attention.output(attention.queries(normed).attention(
                "attention",
                keys,
                values,
                attention.heads,
            ));
            let x = joined(x, "attention", branch.norm("attention_output_norm", norm));
            let mut x = joined(x, "mlp", self.feed_forward(x).norm("mlp_output_norm", norm));
            if self.input_width > 0 {
                let gate =
                    x.linear("layer_input.gate", self.input_width).activation(self.mlp.activation);
                let inner = gate * x.read("layer_inputs").layer_slice(self.input_width);
                x = x + inner
                    .linear("layer_input.down", Linear::residual(self.sizes.width))
                    .norm("layer_input_norm", norm);
            }
            x.stored_scale("output_scale")
        })
    }
}

/// Scales the embeddings, and publishes all layers' own inputs side by side.
fn before(sizes: &Blocks, input_width: usize) -> Vec<Node> {
    let (root, all) = ((sizes.width as f64).sqrt(), sizes.layers.saturating_mul(input_width));
    nodes(|x| {
        let x = x.scale(root);
        if input_width > 0 {
            let own = x.embedding("layer_inputs.embedding", all).scale((input_width as f64).sqrt());
            let norm = Normalization::from(sizes.norm).per_head(input_width);
            let projected = x
                .linear("layer_inputs.projection", all)
                .scale(root.recip())
                .norm("layer_inputs.norm", norm);
            (projected + own).scale(0.5_f64.sqrt()).named("layer_inputs").publish();
        }
        x
    })
}

/// The heads of the full layers. Newer configs list them layer by layer.
fn full_heads(config: &Config, sizes: &Blocks, slides: &[bool]) -> Attention {
    let mut heads = sizes.attention.clone();
    let kv_heads = config
        .optional_size("num_global_key_value_heads")
        .filter(|_| config.flag("attention_k_eq_v", false));
    let mut stated = (config.size("global_head_dim", 512), kv_heads.unwrap_or(heads.kv_heads));
    if config.get("per_layer_config").is_some() {
        let sections = config.section("per_layer_config");
        let usual = (heads.head_dim, heads.kv_heads);
        let of_layer = |number| {
            let key = sections.keys().find(|key| key.parse() == Ok(number));
            let section = key.map(|key| sections.section(key));
            section.map_or(usual, |own| {
                (own.size("head_dim", usual.0), own.size("num_key_value_heads", usual.1))
            })
        };
        stated = of_layer(slides.len() - 1);
        if slides
            .iter()
            .enumerate()
            .any(|(number, &slides)| of_layer(number) != if slides { usual } else { stated })
        {
            config.refuse(
                "per_layer_config",
                "only the full layers may differ, and all of them alike",
            );
        }
    }
    (heads.head_dim, heads.kv_heads) = stated;
    heads
}

fn attentions(config: &Config, sizes: &Blocks, slides: &[bool]) -> [SelfAttention; 2] {
    let ropes = config.section_or("rope_parameters", &ROPES);
    let mut full = sizes.clone();
    full.attention = full_heads(config, sizes, slides);
    let window = Some(config.size("sliding_window", 512));
    [(&full, FULL, None), (sizes, SLIDING, window)].map(|(sizes, kind, window)| {
        let usual = Usual::new(1e4, sizes.attention.head_dim, GEMMA4.max_len(config));
        let rope = rope::read_section(&ropes.section(kind), usual);
        SelfAttention::new(sizes, Some(&rope)).with_head_norm(sizes.norm).with_window(window)
    })
}

fn routed(config: &Config, dense: &Mlp) -> Option<Mlp> {
    config.ignore("expert_intermediate_size");
    let mut routing = Experts::new(config.size("num_experts", 0), config.size("top_k_experts", 0));
    routing.renormalize = true;
    routing.learned_scales = true;
    let routed = experts::routed(dense, config.size("moe_intermediate_size", 0), routing);
    config.flag("enable_moe_block", false).then_some(routed)
}

fn read(config: &Config) -> Described {
    config.require("use_bidirectional_attention", "vision");
    let mut sizes = GEMMA4.biased_blocks(config, false);
    sizes.attention.scale = Some(1.0);
    let mut slides =
        decoder::layers_of_type(config, sizes.layers, SLIDING, |layer| (layer + 1) % 6 != 0);
    // transformers makes the last layer a full one, whatever the config says.
    slides.last_mut().into_iter().for_each(|last| *last = false);
    let [full, sliding] = attentions(config, &sizes, &slides);
    let (positions, _) =
        rope::shared(full.rope.clone().expect("it has one"), GEMMA4.max_len(config));
    let first_reusing = sizes.layers.saturating_sub(config.count("num_kv_shared_layers", 0));
    let is_doubled = config.flag("use_double_wide_mlp", false);
    let keys_are_values = config.flag("attention_k_eq_v", false);
    let routed = routed(config, &sizes.mlp);
    let input_width = config.count("hidden_size_per_layer_input", 256);

    let layer = |number: usize| Layer {
        sizes: &sizes,
        kind: if slides[number] { SLIDING } else { FULL },
        attention: if slides[number] { &sliding } else { &full },
        keys_are_values: keys_are_values && !slides[number],
        reuses_keys: number >= first_reusing,
        mlp: resized(
            &sizes.mlp,
            sizes.mlp.ffn << usize::from(is_doubled && number >= first_reusing),
        ),
        routed: routed.as_ref(),
        input_width,
    };
    let kind = |number| {
        layer(number).kind.to_owned() + if number < first_reusing { "" } else { "_reusing" }
    };
    let blocks = decoder::stack(&sizes, sizes.norm, kind, |number| layer(number).nodes());
    let mut decoder = GEMMA4.decoder(
        config,
        positions,
        decoder::with_before(blocks, before(&sizes, input_width)),
    );
    decoder.logit_softcap = config.optional_number("final_logit_softcapping");
    if config.size("vocab_size_per_layer_input", GEMMA4.vocab_size) != decoder.vocab_size
        && input_width > 0
    {
        config.refuse("vocab_size_per_layer_input", "it must equal `vocab_size`");
    }

    let mut described = decoder::described(decoder, &[&LAYER[..], &SANDWICH, &QK_NORMS].concat());
    described.stored.tensors.extend(rules("model.", "decoder.", &LAYER_INPUTS));
    described.stored.tensors.extend(experts::stacks("model.layers.{n}.experts", MlpKind::Gated));
    // The first files hold them for the layers that reuse others'.
    let unused =
        |number| ["k", "v"].map(|what| format!("model.layers.{number}.self_attn.{what}_*.weight"));
    described.stored.carried.extend((first_reusing..slides.len()).flat_map(unused));
    described
}

/// Only what follows the vocabulary.
fn write(model: &Model) -> Option<Value> {
    Some(json!({ "vocab_size_per_layer_input": model.decoder.vocab_size }))
}
