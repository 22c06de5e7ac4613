//! Nemotron-H. Each layer is one branch: Mamba-2, attention without positions, an MLP or experts.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{
    Activation, Blocks, Export, Linear, Mlp, MlpKind, NormScale, Normalization, Positions, Tensor,
    nodes,
};
use serde_json::Value;

use crate::branches::{SelfAttention, joined, resized};
use crate::config::Config;
use crate::decoder::{self, Defaults, LLAMA};
use crate::experts::{self, SigmoidRouting};
use crate::family::{Described, Family};
use crate::tensors::renames;

pub const FAMILY: Family =
    Family { complete, ..Family::new(&["nemotron_h"], Some("NemotronHForCausalLM"), read) };

const NEMOTRON_H: Defaults = Defaults {
    vocab_size: 131_072,
    kv_heads: Some(8),
    head_dim: Some(128),
    ffn: 21_504,
    activation: ("mlp_hidden_act", Activation::Relu2),
    max_len: 4096,
    ..LLAMA
};
const ROUTING: SigmoidRouting =
    SigmoidRouting { count: 8, top_k: 2, groups: 1, top_groups: 1, scale: 1.0 };

/// For fresh weights, for choosing kernels, for multi-token prediction, and what transformers never reads.
const INERT: &str = "time_step_min time_step_max time_step_floor mamba_dt_min mamba_dt_max mamba_dt_init_floor \
    rescale_prenorm_residual chunk_size mamba_chunk_size use_mamba_kernels mamba_ssm_cache_dtype num_logits_to_keep \
    moe_shared_expert_overlap num_nextn_predict_layers mtp_layers_block_type mtp_hybrid_override_pattern expand \
    mamba_expand mamba_proj_bias n_shared_experts norm_eps hidden_dropout residual_in_fp32 rope_theta \
    partial_rotary_factor attention_head_dim";

/// The letter of each kind of layer, and its names. The first is the one in the plan.
const KINDS: [(char, [&str; 2]); 4] = [
    ('M', ["mamba", "linear_attention"]),
    ('*', ["attention", "full_attention"]),
    ('E', ["moe", "moe"]),
    ('-', ["mlp", "mlp"]),
];

const LAYER: [(&str, &str); 16] = [
    ("norm", "norm"),
    ("mixer.q_proj", "attention.query"),
    ("mixer.k_proj", "attention.key"),
    ("mixer.v_proj", "attention.value"),
    ("mixer.o_proj", "attention.output"),
    ("mixer.up_proj", "mlp.up"),
    ("mixer.down_proj", "mlp.down"),
    ("mixer.fc1_latent_proj", "mlp.to_latent"),
    ("mixer.fc2_latent_proj", "mlp.from_latent"),
    ("mixer.in_proj", "mamba.input"),
    ("mixer.conv1d", "mamba.convolution"),
    ("mixer.A_log", "mamba.a_log"),
    ("mixer.dt_bias", "mamba.dt_bias"),
    ("mixer.D", "mamba.skip.weight"),
    ("mixer.norm", "mamba.scale"),
    ("mixer.out_proj", "mamba.output"),
];

struct Mamba {
    heads: usize,
    head_dim: usize,
    groups: usize,
    state_size: usize,
    taps: usize,
    bias: bool,
    convolution_bias: bool,
    activation: Activation,
}

impl Mamba {
    fn read(config: &Config) -> Self {
        let key = config.either("time_step_limit", "mamba_dt_limit");
        let is_endless = |limit: &Value| limit["__float__"] == "Infinity";
        config.read(key, "[0, Infinity]", |limits| {
            (limits[0].as_f64() == Some(0.0) && is_endless(&limits[1])).then_some(())
        });
        Self {
            heads: config.count("mamba_num_heads", 128),
            head_dim: config.count("mamba_head_dim", 64),
            groups: config.count(config.either("n_groups", "mamba_n_groups"), 8),
            state_size: config.count("ssm_state_size", 128),
            taps: config.size(config.either("conv_kernel", "mamba_d_conv"), 4),
            bias: config.flag("use_bias", false),
            convolution_bias: config.flag(config.either("use_conv_bias", "mamba_conv_bias"), true),
            activation: config.activation("mamba_hidden_act", Activation::Silu),
        }
    }

    fn forward<'a>(&self, x: Tensor<'a>, sizes: &Blocks) -> Tensor<'a> {
        let (inner, keys) = (self.heads * self.head_dim, self.groups * self.state_size);
        let widths = [inner, inner + 2 * keys, self.heads];
        let [gate, joined, steps] = x
            .linear("mamba.input", Linear::new(widths.iter().sum()).with_bias(self.bias))
            .split(1, widths);
        let mixed = joined.convolution("mamba.convolution", self.taps, self.convolution_bias);
        let [x, b, c] = mixed.activation(self.activation).split(1, [inner, keys, keys]);
        let read = c.recurrence("mamba", &[b, x, steps], self.heads, self.groups)
            + x.weight("mamba.skip", &[self.heads]);

        let norm = Normalization::from(sizes.norm)
            .with_scale(NormScale::None)
            .per_head(inner / self.groups.max(1));
        let normed = (gate.activation(Activation::Silu) * read)
            .norm("mamba.norm", norm)
            .weight("mamba.scale", &[inner]);
        // peft refuses it, because Mamba's fused kernel would pass over an adapter.
        normed.linear(
            "mamba.output",
            Linear::residual(sizes.width).with_bias(self.bias).without_adapter(),
        )
    }
}

struct Mixture {
    routed: Mlp,
    shared: Mlp,
    count: usize,
    latent: Option<usize>,
}

impl Mixture {
    fn read(config: &Config, dense: &Mlp) -> Self {
        let routing = ROUTING.read(config);
        Self {
            routed: experts::routed(dense, config.size("moe_intermediate_size", 7688), routing),
            shared: resized(dense, config.size("moe_shared_expert_intermediate_size", 7688)),
            count: routing.count,
            latent: config.optional_size("moe_latent_size"),
        }
    }

    fn forward<'a>(&self, x: Tensor<'a>, width: usize) -> Tensor<'a> {
        let logits = x.linear("mlp.router", Linear::new(self.count).without_adapter());
        let routed = match self.latent {
            None => x.experts("mlp", logits, &self.routed),
            Some(latent) => x
                .linear("mlp.to_latent", Linear::new(latent).with_bias(self.shared.bias))
                .experts("mlp", logits, &self.routed)
                .linear("mlp.from_latent", Linear::residual(width).with_bias(self.shared.bias)),
        };
        routed + x.mlp("shared_expert", &self.shared, width)
    }
}

fn kinds(config: &Config) -> Vec<&'static str> {
    let by_letter =
        |letter| KINDS.iter().find(|(own, _)| *own == letter).map(|(_, names)| names[0]);
    let by_name = |name: &Value| {
        KINDS
            .iter()
            .find(|(_, names)| names.iter().any(|own| name == own))
            .map(|(_, names)| names[0])
    };
    let pattern = config.read("hybrid_override_pattern", "made of M, *, E and -", |pattern| {
        pattern.as_str()?.chars().map(by_letter).collect()
    });
    let listed = config.list(
        config.either("layers_block_type", "layer_types"),
        "a list of mamba, attention, moe and mlp",
        by_name,
    );
    listed.or(pattern).unwrap_or_else(|| vec!["mamba", "moe", "attention", "mlp"])
}

fn read(config: &Config) -> Described {
    config.ignore(INERT);
    // transformers would heed it in generation alone.
    config.require("sliding_window", Value::Null);
    let kinds = kinds(config);
    let mut sizes = NEMOTRON_H.blocks(config);
    sizes.layers = kinds.len();
    sizes.norm.eps = config.number("layer_norm_epsilon", 1e-5);
    sizes.mlp.kind = MlpKind::Plain;
    sizes.mlp.bias = config.flag("mlp_bias", false);
    let (mamba, mixture) = (Mamba::read(config), Mixture::read(config, &sizes.mlp));

    let layer = |number: usize| {
        nodes(|x| {
            let normed = x.norm("norm", sizes.norm);
            let branch = match kinds[number] {
                "mamba" => mamba.forward(normed, &sizes),
                "attention" => SelfAttention::new(&sizes, None).forward(normed),
                "moe" => mixture.forward(normed, sizes.width),
                _ => normed.mlp("mlp", &sizes.mlp, sizes.width),
            };
            joined(x, "mixer", branch)
        })
    };
    let blocks = decoder::stack(&sizes, sizes.norm, |number| kinds[number], layer);
    // No node applies them. They state the length.
    let positions = Positions::scaled_rope(1e4, Some(NEMOTRON_H.max_len(config)), None);

    let mut decoder = NEMOTRON_H.decoder(config, positions, blocks);
    decoder.padding_id = None;
    let mut described = decoder::described(decoder, &LAYER);
    experts::add_rules(&mut described, "model.layers.{n}.mixer", MlpKind::Plain);
    described.stored.tensors.extend(experts::shared_rules("model.layers.{n}.mixer.shared_experts"));
    described.rename_tensors("model.embed_tokens", "model.embeddings");
    described.rename_tensors("model.norm", "model.norm_f");
    described.rename_tensors("model.", "backbone.");
    described.stored.renames = renames([["model.", "backbone."]]);
    described.stored.carried.push("mtp".to_owned());
    described.export.module_renames = renames([["backbone.", "model."]]);
    described
}

/// Only the usual limits are accepted, and JSON cannot spell them.
fn complete(_: &ExportRequest, config: &mut Value, _: &mut Export) -> Option<()> {
    config
        .as_object_mut()?
        .retain(|key, _| !["time_step_limit", "mamba_dt_limit"].contains(&&**key));
    Some(())
}
