//! The `hf-model` plugin: describes a Hugging Face model from its `config.json`, and says how a
//! description is written back as one.

mod config;
mod gpt2;
mod inert;
mod llama;
mod molmo;
mod multimodal;
mod t5;
mod tower;

use recipec_sdk::schema::{
    Blocks, Connector, Export, Model, Part, Pretrained, StoredWeights, TensorRule, Vision,
};
use recipec_sdk::{
    BoundSource, Code, Description, ExportRequest, ModelParts, PluginContext, Problem, Result,
};
use serde_json::Value;

use crate::config::Config;

const FAMILIES: &str =
    "gpt2, llama, mistral, mixtral, qwen2, t5, clip, siglip, llava, idefics3 and molmo";

recipec_sdk::plugin! {
    name: "hf-model",
    summary: "Hugging Face models: GPT-2, Llama, Mistral, Mixtral, Qwen2, T5, CLIP, SigLIP, LLaVA, Idefics3, Molmo",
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

fn import(source: &BoundSource) -> Result<ModelParts> {
    let file = recipec_sdk::read_object(source, "config.json")?.ok_or_else(|| {
        let is_adapter =
            matches!(recipec_sdk::read_object(source, "adapter_config.json"), Ok(Some(_)));
        let (message, hint) = match &*source.kind {
            "file" => ("this is one file, not a model", "bind the folder that holds it"),
            _ if is_adapter => (
                "this is an adapter, not a model",
                "bind the run that trained it, or a model that it is merged into",
            ),
            _ => {
                ("there is no config.json", "bind a model's folder, hf:ORG/REPO or an earlier run")
            }
        };
        Problem::error(Code::MissingInput, message).at(&source.input).hint(hint)
    })?;
    let file = Value::Object(file);
    let config = Config::new(&file, &source.input);
    config.require("quantization_config", Value::Null);
    let (mut parts, mut stored) = (ModelParts::default(), StoredWeights::default());
    match config.text("model_type", "") {
        "gpt2" => parts.decoder = Some(gpt2::import(&config, &mut stored)),
        family if llama::FAMILIES.contains(&family) => {
            llama::import_alone(&config, &mut parts, &mut stored)
        }
        "clip" | "siglip" | "clip_vision_model" | "siglip_vision_model" => {
            parts.vision = Some(tower::import_alone(&config, &mut stored));
        }
        "t5" => t5::import(&config, &mut parts, &mut stored),
        "molmo" => {
            molmo::import(&config, &mut parts, &mut stored);
            parts.export = Some(molmo::export(source, &file)?);
        }
        "llava" => multimodal::import_llava(&config, &mut parts, &mut stored),
        "idefics3" => multimodal::import_idefics3(&config, &mut parts, &mut stored),
        _ => config.refuse("model_type", &format!("the families are {FAMILIES}")),
    }
    config.finish()?;
    stored.files = weight_files(source)?;
    stored.ignore.extend(["*.rotary_emb.inv_freq", "*.position_ids"].map(str::to_owned));
    let present = [
        parts.vision.as_ref().map(|_| Part::Vision),
        parts.connector.as_ref().map(|_| Part::Connector),
        parts.encoder.as_ref().map(|_| Part::Encoder),
        parts.decoder.as_ref().map(|_| Part::Decoder),
    ];
    parts.pretrained =
        Some(Pretrained::new(&source.input, present.into_iter().flatten().collect(), Some(stored)));
    Ok(parts)
}

fn weight_files(source: &BoundSource) -> Result<Vec<String>> {
    let names = recipec_sdk::entries(source, "")?;
    for single in ["model.safetensors", "pytorch_model.bin"] {
        if names.iter().any(|name| name == single) {
            return Ok(vec![single.to_owned()]);
        }
        if let Some(index) = recipec_sdk::read_object(source, &format!("{single}.index.json"))? {
            let shards = index
                .get("weight_map")
                .and_then(Value::as_object)
                .into_iter()
                .flat_map(|map| map.values());
            let mut shards: Vec<_> = shards.filter_map(Value::as_str).map(str::to_owned).collect();
            shards.sort_unstable();
            shards.dedup();
            return Ok(shards);
        }
    }
    // The model can still be costed. The host refuses to train it.
    Ok(Vec::new())
}

fn export(request: &ExportRequest) -> Option<Export> {
    let mut export = Export::default();
    let decoder = &request.export.decoder;
    let mut config = match (&request.export.vision, &request.export.encoder) {
        (None, Some(encoder)) => t5::export(encoder, decoder, &mut export)?,
        _ if !is_plain(&request.export) => return None,
        (Some(_), _) => multimodal::export(request, &mut export)?,
        (None, None) => gpt2::export(decoder, &mut export)
            .or_else(|| llama::export_alone(decoder, &mut export))?,
    };
    config["dtype"] = "float32".into();
    let text =
        if config.get("text_config").is_some() { &mut config["text_config"] } else { &mut config };
    let special = request.tokenizer.special;
    (text["bos_token_id"], text["eos_token_id"]) = (special.bos.into(), special.eos.into());
    if let (Some(pad), true) = (special.pad, text["model_type"] == "gpt2") {
        text["pad_token_id"] = pad.into();
    }
    if request.export.encoder.is_some() {
        config["pad_token_id"] = special.pad.or(special.eos).into();
    }
    export.files.insert("config.json".to_owned(), config);
    Some(export)
}

/// Whether the model has none of the blocks that only T5 and Molmo have.
fn is_plain(Model { vision, connector, encoder, decoder, .. }: &Model) -> bool {
    let is_usual = |blocks: &Blocks| {
        blocks.attention.scale.is_none()
            && blocks.mlp.dropout == 0.0
            && blocks.output_dropout == 0.0
    };
    let is_usual_tower = |vision: &Vision| {
        is_usual(&vision.blocks)
            && !vision.channels_last
            && !vision.without_final_norm
            && vision.features.earlier_outputs.is_empty()
    };
    let is_usual_connector = |joint: &Connector| {
        joint.pooling.is_none() && joint.gated_ffn.is_none() && !joint.marks_padding && !joint.adds
    };
    encoder.is_none()
        && is_usual(&decoder.blocks)
        && decoder.head_scale.is_none()
        && decoder.input_only_rows == 0
        && vision.iter().all(is_usual_tower)
        && connector.iter().all(is_usual_connector)
        && (vision.is_none() || decoder.blocks.mlp.experts.is_none())
}

/// A rule for each pair of a stored name and a parameter, under their prefixes.
fn rules(stored: &str, own: &str, pairs: &[(&str, &str)]) -> impl Iterator<Item = TensorRule> {
    pairs.iter().map(move |(name, parameter)| {
        TensorRule::new(format!("{stored}{name}"), vec![format!("{own}{parameter}")])
    })
}

fn renames<const N: usize>(pairs: [[&str; 2]; N]) -> Vec<[String; 2]> {
    pairs.map(|pair| pair.map(str::to_owned)).into()
}
