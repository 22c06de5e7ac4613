//! Llama, and Mistral, Mixtral and Qwen2, which differ from it in window, experts and biases.

use recipec_sdk::ModelParts;
use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Experts, Export, Mlp, MlpKind, Norm, NormKind,
    Positions, RopeScaling, StoredWeights, TensorRule,
};
use serde_json::{Value, json};

use crate::config::{Config, activation_name};
use crate::{renames, rules};

pub const FAMILIES: [&str; 4] = ["llama", "mistral", "mixtral", "qwen2"];

/// transformers reads none of these: they are left over from the trainers that made the models.
const INERT: &str = "is_llama_config rope_interleaved neftune_noise_alpha perceiver_config pixel_shuffle_factor \
    qk_layer_norms use_resampler use_mrope seq_length bias dual_chunk_attention_config";
/// Each is read where the family has the feature, and transformers passes over it in the others.
const OF_SOME_FAMILIES: &str =
    "attention_bias mlp_bias sliding_window use_sliding_window max_window_layers";

/// `body` and `head` are the prefixes of the stored names.
pub fn tensors(body: &str, head: &str) -> Vec<TensorRule> {
    let block = [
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
    rules(body, "decoder.", &[("embed_tokens", "embedding"), ("norm", "final_norm")])
        .chain(rules(&format!("{body}layers.{{n}}."), "decoder.blocks.{n}.", &block))
        .chain(rules(head, "decoder.", &[("lm_head", "head")]))
        .collect()
}

fn tensors_alone(decoder: &Decoder) -> Vec<TensorRule> {
    let (mut all, stored, own) =
        (tensors("model.", ""), "model.layers.{n}.block_sparse_moe.", "decoder.blocks.{n}.mlp.");
    if let Some(experts) = decoder.blocks.mlp.experts {
        all.extend(rules(stored, own, &[("gate", "router")]));
        for expert in 0..experts.count.min(1024) {
            let [stored, own] = [stored, own].map(|prefix| format!("{prefix}experts.{expert}."));
            all.extend(rules(&stored, &own, &[("w1", "gate"), ("w3", "up"), ("w2", "down")]));
        }
    }
    all
}

/// As transformers 5 holds Mixtral's experts, and may save them: stacked, with the gate joined on.
fn stacked_experts(count: usize) -> Vec<TensorRule> {
    let stack = |name: &str, parts: &[&str]| {
        let of_expert = |expert| {
            parts
                .iter()
                .map(move |part| format!("decoder.blocks.{{n}}.mlp.experts.{expert}.{part}.weight"))
        };
        TensorRule::new(
            format!("model.layers.{{n}}.mlp.experts.{name}"),
            (0..count.min(1024)).flat_map(of_expert).collect(),
        )
    };
    let router = rules("model.layers.{n}.mlp.", "decoder.blocks.{n}.mlp.", &[("gate", "router")]);
    router.chain([stack("gate_up_proj", &["gate", "up"]), stack("down_proj", &["down"])]).collect()
}

pub fn import_alone(config: &Config, parts: &mut ModelParts, stored: &mut StoredWeights) {
    let decoder = import(config);
    stored.tensors = tensors_alone(&decoder);
    stored.renames = renames([["model.", "model."], ["lm_head.", "lm_head."], ["", "model."]]);
    // Some files hold a copy of a tied head.
    stored.ignore.push("lm_head".to_owned());
    parts.other_layouts =
        decoder.blocks.mlp.experts.map_or(Vec::new(), |it| stacked_experts(it.count));
    parts.decoder = Some(decoder);
}

pub fn import(config: &Config) -> Decoder {
    let family = config.text("model_type", "llama");
    let (vocab_size, ffn, kv_heads, max_len) = match family {
        "mistral" | "mixtral" => (32_000, 14_336, Some(8), 131_072),
        "qwen2" => (151_936, 22_016, Some(32), 32_768),
        _ => (32_000, 11_008, None, 2048),
    };
    if !FAMILIES.contains(&family) {
        config.refuse("model_type", "the language model must be llama, mistral, mixtral or qwen2");
    }
    config.require("is_causal", true);
    config.ignore(INERT);
    config.ignore(OF_SOME_FAMILIES);
    let (width, heads) = (config.size("hidden_size", 4096), config.size("num_attention_heads", 32));
    let layers = config.size("num_hidden_layers", 32);
    let kv_heads = config
        .get("num_key_value_heads")
        .map_or(kv_heads, |_| config.optional_size("num_key_value_heads"));
    let mut attention =
        Attention::new(heads, kv_heads.unwrap_or(heads), config.size("head_dim", width / heads));
    attention.output_bias = family == "llama" && config.flag("attention_bias", false);
    attention.qkv_bias = attention.output_bias || family == "qwen2";
    attention.window = window(config, family, layers);
    attention.dropout = config.number("attention_dropout", 0.0);
    let activation = config.activation("hidden_act", Activation::Silu);
    let mut mlp = Mlp::new(MlpKind::Gated, config.size("intermediate_size", ffn), activation);
    mlp.bias = family == "llama" && config.flag("mlp_bias", false);
    if family == "mixtral" {
        config.require("router_jitter_noise", 0.0);
        // The balancing loss applies either way.
        config.ignore("output_router_logits");
        let mut experts = Experts::new(
            config.size(config.either("num_local_experts", "num_experts"), 8),
            config.size("num_experts_per_tok", 2),
        );
        (experts.renormalize, experts.balance) =
            (true, config.number("router_aux_loss_coef", 0.001));
        mlp.experts = Some(experts);
    }
    let (eps, base) = if family == "mixtral" { (1e-5, 1e6) } else { (1e-6, 1e4) };
    let norm = Norm::new(NormKind::Rms, config.number("rms_norm_eps", eps));

    let max_len = config.size("max_position_embeddings", max_len);
    if family == "llama" && config.size("sliding_window", max_len) < max_len {
        config.refuse("sliding_window", "transformers' Llama heeds it in generation alone; remove it, or make the model a `mistral`");
    }
    let positions = rope(config, base, max_len);
    let blocks = Blocks::new(layers, width, norm, attention, mlp);
    let mut decoder = Decoder::new(config.size("vocab_size", vocab_size), positions, blocks);
    decoder.tied_head = config.flag("tie_word_embeddings", false);
    decoder.padding_id =
        config.get("pad_token_id").and_then(Value::as_u64).and_then(|id| id.try_into().ok());
    decoder.family = Some(family.to_owned());
    decoder
}

fn window(config: &Config, family: &str, layers: usize) -> Option<usize> {
    let size =
        config.get("sliding_window").map_or(Some(4096), |_| config.optional_size("sliding_window"));
    let (key, sliding_layers) = match config.get("layer_types").and_then(Value::as_array) {
        _ if family == "mixtral" => return config.optional_size("sliding_window"),
        _ if family == "llama"
            || (family == "qwen2" && !config.flag("use_sliding_window", false)) =>
        {
            return None;
        }
        Some(types) => {
            ("layer_types", types.iter().filter(|kind| *kind != "full_attention").count())
        }
        None if family == "mistral" => return size,
        None => (
            "use_sliding_window",
            layers.saturating_sub(config.number("max_window_layers", 28.0) as usize),
        ),
    };
    if size.is_some() && ![0, layers].contains(&sliding_layers) {
        config.refuse(key, "all layers must have the same window");
    }
    size.filter(|_| sliding_layers > 0)
}

pub fn rope(config: &Config, usual_base: f64, max_len: usize) -> Positions {
    let rope = config.section(config.either("rope_parameters", "rope_scaling"));
    config.require("partial_rotary_factor", 1.0);
    rope.require("partial_rotary_factor", 1.0);
    let key = rope.either("type", "rope_type");
    let kind = rope.text(key, "default");
    if !["default", "llama3"].contains(&kind) {
        rope.refuse(key, "only plain RoPE and Llama 3's scaling are implemented");
    }
    // Plain RoPE passes over it.
    rope.ignore("factor");
    let scaling = (kind == "llama3").then(|| {
        let length = rope.size("original_max_position_embeddings", max_len) as f64;
        let [high, low] = [("high_freq_factor", 4.0), ("low_freq_factor", 1.0)]
            .map(|(key, usual)| rope.number(key, usual));
        RopeScaling::new(rope.number("factor", 8.0), length / high, length / low)
    });
    Positions::scaled_rope(
        rope.number("rope_theta", config.number("rope_theta", usual_base)),
        Some(max_len),
        scaling,
    )
}

pub fn export_alone(decoder: &Decoder, export: &mut Export) -> Option<Value> {
    export.tensors = tensors_alone(decoder);
    if decoder.blocks.mlp.experts.is_some() {
        export.fused_modules = ["w1", "w2", "w3"].map(str::to_owned).into();
    }
    self::export(decoder)
}

/// RoPE is written as transformers 4 spells it, which 5 reads too.
pub fn export(decoder: &Decoder) -> Option<Value> {
    let Positions::Rope { base, max_len, scaling, .. } = decoder.positions else { return None };
    let Blocks { layers, width, norm, attention, mlp, .. } = &decoder.blocks;
    if norm.kind != NormKind::Rms || norm.bias || mlp.kind != MlpKind::Gated {
        return None;
    }
    let window = attention.window;
    let mut config = match (attention.qkv_bias, attention.output_bias, mlp.bias) {
        biases if let Some(experts) = mlp.experts => {
            (biases == (false, false, false) && experts.renormalize).then(|| {
                json!({
                    "architectures": ["MixtralForCausalLM"],
                    "model_type": "mixtral",
                    "sliding_window": window,
                    "num_local_experts": experts.count,
                    "num_experts_per_tok": experts.top_k,
                    "router_aux_loss_coef": experts.balance,
                })
            })?
        }
        (true, false, false) => json!({
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "use_sliding_window": window.is_some(),
            "sliding_window": window,
            "max_window_layers": 0,
        }),
        (false, false, false)
            if window.is_some() || decoder.family.as_deref() == Some("mistral") =>
        {
            json!({ "architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": window })
        }
        (qkv, output, mlp) if qkv == output && window.is_none() => {
            json!({ "architectures": ["LlamaForCausalLM"], "model_type": "llama", "attention_bias": qkv, "mlp_bias": mlp })
        }
        _ => return None,
    };
    let scaling = scaling.map(|scaling| {
        let length = scaling.longest.round();
        json!({
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": length / scaling.longest,
            "high_freq_factor": length / scaling.shortest,
            "original_max_position_embeddings": length as u64,
        })
    });
    let shared = json!({
        "vocab_size": decoder.vocab_size,
        "hidden_size": width,
        "intermediate_size": mlp.ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "hidden_act": activation_name(mlp.activation)?,
        "rms_norm_eps": norm.eps,
        "attention_dropout": attention.dropout,
        "rope_theta": base,
        "rope_scaling": scaling,
        "pad_token_id": decoder.padding_id,
        "tie_word_embeddings": decoder.tied_head,
    });
    let fields = config.as_object_mut()?;
    fields.extend(shared.as_object()?.clone());
    fields.extend(max_len.map(|length| ("max_position_embeddings".to_owned(), length.into())));
    Some(config)
}
