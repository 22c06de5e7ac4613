//! A model plugin for StarCoder2, of which the host knows nothing.
//!
//! ```sh
//! recipec new starcoder2 --lang rust --plugin
//! cp starcoder2.rs starcoder2/src/lib.rs && starcoder2/build.sh
//! recipec run gpt --input model=hf:bigcode/starcoder2-3b --input data=code/ \
//!     --plugin hf-model=starcoder2/starcoder2.wasm
//! ```
//!
//! Given a model, it says which building blocks `config.json` means and where each weight is
//! stored. Given no source, it says how the finished model in its options is written back.

use std::collections::{BTreeMap, BTreeSet};

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Export, Mlp, MlpKind, Norm, NormKind, Part, Positions,
    Pretrained, StoredWeights, TensorRule,
};
use recipec_sdk::{
    BoundSource, Code, Description, ExportRequest, ModelParts, PluginContext, Problem, Problems,
    Result,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The first name of each is the one that is exported.
const ACTIVATIONS: [(&str, Activation); 5] = [
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_new", Activation::GeluTanh),
    ("gelu", Activation::Gelu),
    ("relu", Activation::Relu),
    ("silu", Activation::Silu),
];

recipec_sdk::plugin! {
    name: "starcoder2",
    summary: "StarCoder2 models in Hugging Face's format",
    describe: describe,
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let mut description = Description::default();
    match context.sources() {
        [] => description.export = export(&context.options()?),
        [source] => description.model = Some(import(source)?),
        [source, ..] => {
            let problem = Problem::error(Code::Conflict, "a model is one folder or repository");
            return Err(problem.at(&source.input).hint("bind this input once").into());
        }
    }
    Ok(description)
}

/// The stored name of each parameter. The host follows these rules in both directions.
fn tensors() -> Vec<TensorRule> {
    let outer =
        [("model.embed_tokens", "embedding"), ("model.norm", "final_norm"), ("lm_head", "head")];
    let block = [
        ("input_layernorm", "attention_norm"),
        ("self_attn.q_proj", "attention.query"),
        ("self_attn.k_proj", "attention.key"),
        ("self_attn.v_proj", "attention.value"),
        ("self_attn.o_proj", "attention.output"),
        ("post_attention_layernorm", "mlp_norm"),
        ("mlp.c_fc", "mlp.up"),
        ("mlp.c_proj", "mlp.down"),
    ];
    let rule = |stored: &str, own: &str| TensorRule::new(stored, vec![format!("decoder.{own}")]);
    let mut rules = Vec::from(outer.map(|(stored, own)| rule(stored, own)));
    rules.extend(block.map(|(stored, own)| {
        rule(&format!("model.layers.{{n}}.{stored}"), &format!("blocks.{{n}}.{own}"))
    }));
    rules
}

fn import(source: &BoundSource) -> Result<ModelParts> {
    let file = recipec_sdk::read_object(source, "config.json")?
        .ok_or_else(|| missing(source, "config.json"))?;
    let mut config =
        Config { file: file.into(), input: source.input.clone(), problems: Problems::default() };
    if config.value("model_type") != "starcoder2" {
        config.refuse("model_type", "this plugin reads only starcoder2");
        config.problems.stop_on_error()?;
    }
    let decoder = decoder(&mut config);
    config.problems.stop_on_error()?;

    let mut stored = StoredWeights::default();
    stored.files = weight_files(source)?;
    stored.tensors = tensors();
    // Some files hold a copy of a tied head.
    stored.ignore.push("lm_head".to_owned());
    let mut parts = ModelParts::default();
    parts.decoder = Some(decoder);
    parts.pretrained = Some(Pretrained::new(&source.input, vec![Part::Decoder], Some(stored)));
    Ok(parts)
}

/// The defaults are those of transformers' `Starcoder2Config`.
fn decoder(config: &mut Config) -> Decoder {
    config.require("quantization_config", Value::Null);
    let width = config.get("hidden_size").unwrap_or(3072);
    let heads = config.get("num_attention_heads").unwrap_or(24);
    let has_biases = config.get("use_bias").unwrap_or(true);

    let mut norm = Norm::new(NormKind::Layer, config.get("norm_epsilon").unwrap_or(1e-5));
    norm.bias = true;
    let head_dim = config.get("head_dim").unwrap_or(width / usize::max(heads, 1));
    let mut attention =
        Attention::new(heads, config.get("num_key_value_heads").unwrap_or(2), head_dim);
    attention.qkv_bias = has_biases;
    attention.output_bias = has_biases;
    attention.window = config.get("sliding_window");
    attention.dropout = config.get("attention_dropout").unwrap_or(0.0);
    let ffn = config.get("intermediate_size").unwrap_or(12_288);
    let mut mlp = Mlp::new(MlpKind::Plain, ffn, activation(config));
    mlp.bias = has_biases;
    let layers = config.get("num_hidden_layers").unwrap_or(30);
    let mut blocks = Blocks::new(layers, width, norm, attention, mlp);
    blocks.residual_dropout = config.get("residual_dropout").unwrap_or(0.0);

    let mut decoder =
        Decoder::new(config.get("vocab_size").unwrap_or(49_152), rope(config), blocks);
    decoder.embedding_dropout = config.get("embedding_dropout").unwrap_or(0.0);
    decoder.tied_head = config.get("tie_word_embeddings").unwrap_or(true);
    decoder.padding_id = config.get("pad_token_id");
    decoder
}

fn activation(config: &mut Config) -> Activation {
    let Some(name) = config.get::<String>("hidden_act") else { return Activation::GeluTanh };
    let known = ACTIVATIONS.iter().find(|(known, _)| *known == name);
    known.map(|(_, activation)| *activation).unwrap_or_else(|| {
        let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
        config.refuse("hidden_act", &format!("the activations are {names}"));
        Activation::GeluTanh
    })
}

/// transformers 4 and 5 spell these settings differently.
fn rope(config: &mut Config) -> Positions {
    config.require("partial_rotary_factor", json!(1.0));
    let mut base = config.get("rope_theta");
    for section in ["rope_parameters", "rope_scaling"] {
        config.require(&format!("{section}.rope_type"), json!("default"));
        config.require(&format!("{section}.type"), json!("default"));
        config.require(&format!("{section}.partial_rotary_factor"), json!(1.0));
        base = config.get(&format!("{section}.rope_theta")).or(base);
    }
    let max_len = config.get("max_position_embeddings").unwrap_or(4096);
    Positions::scaled_rope(base.unwrap_or(10_000.0), Some(max_len), None)
}

fn weight_files(source: &BoundSource) -> Result<Vec<String>> {
    const WHOLE: &str = "model.safetensors";
    if recipec_sdk::entries(source, "")?.iter().any(|name| name == WHOLE) {
        return Ok(vec![WHOLE.to_owned()]);
    }
    let shards: BTreeMap<String, String> =
        recipec_sdk::read_object(source, &format!("{WHOLE}.index.json"))?
            .and_then(|mut index| serde_json::from_value(index.remove("weight_map")?).ok())
            .ok_or_else(|| missing(source, "model.safetensors, whole or in shards"))?;
    Ok(Vec::from_iter(BTreeSet::from_iter(shards.into_values())))
}

fn missing(source: &BoundSource, what: &str) -> Problem {
    let problem = Problem::error(Code::MissingInput, format!("there is no {what}"));
    problem.at(&source.input).hint("bind a model's folder or hf:ORG/REPO")
}

/// `None` unless the model is still a StarCoder2, as a recipe may have changed any part of it.
fn export(ExportRequest { export: model, tokenizer, .. }: &ExportRequest) -> Option<Export> {
    let Decoder { blocks, positions, .. } = &model.decoder;
    let Positions::Rope { base, max_len, .. } = positions else { return None };
    let activation = ACTIVATIONS.iter().find(|(_, known)| *known == blocks.mlp.activation)?.0;
    let file = json!({
        "architectures": ["Starcoder2ForCausalLM"],
        "model_type": "starcoder2",
        "dtype": "float32",
        "vocab_size": model.decoder.vocab_size,
        "hidden_size": blocks.width,
        "intermediate_size": blocks.mlp.ffn,
        "num_hidden_layers": blocks.layers,
        "num_attention_heads": blocks.attention.heads,
        "num_key_value_heads": blocks.attention.kv_heads,
        "head_dim": blocks.attention.head_dim,
        "hidden_act": activation,
        "norm_epsilon": blocks.norm.eps,
        "use_bias": blocks.mlp.bias,
        "sliding_window": blocks.attention.window,
        "rope_theta": base,
        "max_position_embeddings": max_len.unwrap_or(4096),
        "attention_dropout": blocks.attention.dropout,
        "residual_dropout": blocks.residual_dropout,
        "embedding_dropout": model.decoder.embedding_dropout,
        "tie_word_embeddings": model.decoder.tied_head,
        "bos_token_id": tokenizer.special.bos,
        "eos_token_id": tokenizer.special.eos,
        "pad_token_id": model.decoder.padding_id,
    });

    // Reading the file back shows whether it says everything, even of fields added later.
    let mut config = Config { file, input: String::new(), problems: Problems::default() };
    let read_back = decoder(&mut config);
    let is_faithful = model.parts() == [Part::Decoder]
        && read_back.blocks == *blocks
        && matches!(positions, Positions::Rope { scaling: None, .. })
        && (model.decoder.head_scale, model.decoder.input_only_rows) == (None, 0);
    is_faithful.then(|| {
        let mut export = Export::default();
        export.tensors = tensors();
        export.files.insert("config.json".to_owned(), config.file);
        export
    })
}

/// `config.json`, and every option in it that cannot be honoured. A key may be a dotted path.
struct Config {
    file: Value,
    input: String,
    problems: Problems,
}

impl Config {
    fn value(&self, key: &str) -> &Value {
        key.split('.').fold(&self.file, |value, name| &value[name])
    }

    /// `None` if the key is absent or null.
    fn get<T: DeserializeOwned>(&mut self, key: &str) -> Option<T> {
        serde_json::from_value(self.value(key).clone()).unwrap_or_else(|error| {
            self.refuse(key, &error.to_string());
            None
        })
    }

    /// Refuses an option that changes the mathematics, unless it has its usual value.
    fn require(&mut self, key: &str, usual: Value) {
        let value = self.value(key);
        let is_same_number = value.is_number() && value.as_f64() == usual.as_f64();
        if !value.is_null() && *value != usual && !is_same_number {
            self.refuse(key, &format!("only {usual} is implemented"));
        }
    }

    fn refuse(&mut self, key: &str, hint: &str) {
        let message = format!("`{key}` = {} is not supported", self.value(key));
        let place = format!("{}: config.json: {key}", self.input);
        self.problems.push(Problem::error(Code::UnsupportedModel, message).at(place).hint(hint));
    }
}
