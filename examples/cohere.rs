//! A model plugin for Cohere's Command R, whose layer the short form cannot say: attention and the
//! MLP read one norm side by side, and each head of the queries and keys has a norm of its own.
//!
//! ```sh
//! recipec new cohere --lang rust --plugin
//! cp cohere.rs cohere/src/lib.rs && cohere/build.sh
//! recipec run gpt --input model=DIR --input data=corpus.txt --plugin hf-model=cohere/cohere.wasm
//! ```

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Decoder, Export, Graph, Linear, Mlp, MlpKind, Node, NormScale,
    Normalization, Part, Positions, Pretrained, Rope, StoredWeights, TensorRule, nodes,
};
use recipec_sdk::{
    BoundSource, Code, Description, ExportRequest, ModelParts, PluginContext, Problem, Result,
};
use serde::Deserialize;
use serde_json::Value;

recipec_sdk::plugin! {
    name: "cohere",
    summary: "Command R models in Hugging Face's format",
    describe: describe,
}

/// As `save_pretrained` of transformers 5 writes it.
#[derive(Deserialize)]
struct Config {
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    hidden_act: Activation,
    max_position_embeddings: usize,
    layer_norm_eps: f64,
    logit_scale: f64,
    attention_bias: bool,
    attention_dropout: f64,
    use_qk_norm: bool,
    tie_word_embeddings: bool,
    pad_token_id: Option<u32>,
    rope_parameters: RopeParameters,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "snake_case", deny_unknown_fields)]
enum RopeParameters {
    Default { rope_theta: f64 },
}

fn layer(config: &Config) -> Vec<Node> {
    let width = config.hidden_size;
    let heads = config.num_attention_heads;
    let head_dim = config.head_dim.unwrap_or(width / heads.max(1));
    let mut attention = Attention::new(heads, config.num_key_value_heads, head_dim);
    attention.qkv_bias = config.attention_bias;
    attention.dropout = config.attention_dropout;
    let output = Linear::residual(width).with_bias(config.attention_bias);
    let mlp = Mlp::new(MlpKind::Gated, config.intermediate_size, config.hidden_act);
    let norm = Normalization::layer(config.layer_norm_eps);
    let head_norm = norm.with_scale(NormScale::None).per_head(head_dim);
    let rope = Rope::new(head_dim).interleaved();

    nodes(|x| {
        let normed = x.norm("norm", norm);
        let mut q = normed.queries("attention", &attention);
        let mut k = normed.keys("attention", &attention);
        let v = normed.values("attention", &attention);
        if config.use_qk_norm {
            q = q.norm("unit_queries", head_norm).weight("query_norm", &[heads, head_dim]);
            k = k.norm("unit_keys", head_norm).weight("key_norm", &[attention.kv_heads, head_dim]);
        }
        let mixed = q.rope(&rope).attention("attention", k.rope(&rope), v, &attention);
        x + mixed.linear("attention.output", output) + normed.mlp("mlp", &mlp, width)
    })
}

fn decoder(file: &Value) -> Result<Decoder, String> {
    let config = Config::deserialize(file).map_err(|error| error.to_string())?;
    if config.model_type != "cohere" {
        return Err(format!("it describes a `{}`", config.model_type));
    }
    let mut graph = Graph::repeating(layer(&config));
    graph.after = nodes(|x| x.norm("final_norm", Normalization::layer(config.layer_norm_eps)));
    let blocks = Blocks::of_graph(config.num_hidden_layers, config.hidden_size, graph);
    let RopeParameters::Default { rope_theta } = config.rope_parameters;
    let positions = Positions::scaled_rope(rope_theta, Some(config.max_position_embeddings), None);

    let mut decoder = Decoder::new(config.vocab_size, positions, blocks);
    decoder.tied_head = config.tie_word_embeddings;
    decoder.head_scale = Some(config.logit_scale);
    decoder.padding_id = config.pad_token_id;
    Ok(decoder)
}

/// The stored name of each parameter. The host follows these rules in both directions.
fn tensors() -> Vec<TensorRule> {
    let pairs = [
        ("model.embed_tokens", "embedding"),
        ("model.layers.{n}.input_layernorm", "blocks.{n}.norm"),
        ("model.layers.{n}.self_attn.q_proj", "blocks.{n}.attention.query"),
        ("model.layers.{n}.self_attn.k_proj", "blocks.{n}.attention.key"),
        ("model.layers.{n}.self_attn.v_proj", "blocks.{n}.attention.value"),
        ("model.layers.{n}.self_attn.q_norm", "blocks.{n}.query_norm"),
        ("model.layers.{n}.self_attn.k_norm", "blocks.{n}.key_norm"),
        ("model.layers.{n}.self_attn.o_proj", "blocks.{n}.attention.output"),
        ("model.layers.{n}.mlp.gate_proj", "blocks.{n}.mlp.gate"),
        ("model.layers.{n}.mlp.up_proj", "blocks.{n}.mlp.up"),
        ("model.layers.{n}.mlp.down_proj", "blocks.{n}.mlp.down"),
        ("model.norm", "final_norm"),
        ("lm_head", "head"),
    ];
    pairs.map(|(stored, own)| TensorRule::new(stored, vec![format!("decoder.{own}")])).into()
}

fn import(source: &BoundSource) -> Result<ModelParts> {
    let file = Value::from(recipec_sdk::read_object(source, "config.json")?);
    let mut parts = ModelParts::default();
    parts.decoder = Some(decoder(&file).map_err(|cause| {
        Problem::error(Code::UnsupportedModel, format!("cannot use config.json: {cause}"))
            .at(&source.input)
            .hint("bind a Cohere model that transformers 5 has saved, with plain RoPE")
    })?);
    // The host gives it back with a request for an export.
    parts.config = Some(file);

    let mut stored = StoredWeights::default();
    stored.files = recipec_sdk::entries(source, "")?;
    stored.files.retain(|name| name.starts_with("model") && name.ends_with(".safetensors"));
    stored.tensors = tensors();
    parts.pretrained = Some(Pretrained::new(&source.input, vec![Part::Decoder], Some(stored)));
    Ok(parts)
}

/// The source's config, if it still describes the model: a recipe may have changed any part of it.
fn export(ExportRequest { export: model, .. }: &ExportRequest, source: &Value) -> Option<Export> {
    let mut file = source.clone();
    file["vocab_size"] = model.decoder.vocab_size.into();
    file["tie_word_embeddings"] = model.decoder.tied_head.into();
    file["dtype"] = "float32".into();

    let mut both = [decoder(&file).ok()?, model.decoder.clone()];
    for decoder in &mut both {
        decoder.set_dropout(0.0);
        decoder.added_rows = 0;
    }
    (both[0] == both[1] && model.parts() == [Part::Decoder]).then(|| {
        let mut export = Export::default();
        export.tensors = tensors();
        export.files.insert("config.json".to_owned(), file);
        export
    })
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let mut description = Description::default();
    match (context.sources(), context.source_configs()) {
        ([source], _) => description.model = Some(import(source)?),
        ([], [config]) => description.export = export(&context.options()?, config),
        ([], _) => {}
        ([source, ..], _) => {
            let problem = Problem::error(Code::Conflict, "a model is one folder or repository");
            return Err(problem.at(&source.input).hint("bind this input once").into());
        }
    }
    Ok(description)
}
