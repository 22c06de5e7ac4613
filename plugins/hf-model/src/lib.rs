//! The `hf-model` plugin: describes a Hugging Face model from its `config.json`, and says how a
//! description is written back as one.

mod branches;
mod config;
mod decoder;
mod experts;
mod export;
mod families;
mod family;
mod inert;
mod processor;
mod quantization;
mod rope;
mod tensors;
mod tower;

use recipec_sdk::schema::{Part, Pretrained};
use recipec_sdk::{BoundSource, Code, Description, ModelParts, PluginContext, Problem, Result};
use serde_json::Value;

use crate::family::Described;

recipec_sdk::plugin! {
    name: "hf-model",
    summary: "Hugging Face models, described from their config.json",
    describe: describe,
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let mut description = Description::default();
    match context.sources() {
        [] => description.export = export::export(&context.options()?, context.source_configs()),
        [source] => {
            description.model =
                Some(import(source, context.options::<Value>()?["language_only"] == true)?)
        }
        [source, ..] => {
            let problem = Problem::error(Code::Conflict, "a model is one folder or repository");
            return Err(problem.at(&source.input).hint("bind this input once").into());
        }
    }
    Ok(description)
}

fn import(source: &BoundSource, language_only: bool) -> Result<ModelParts> {
    let mut file = Value::Object(
        recipec_sdk::read_object(source, "config.json")?.ok_or_else(|| no_config(source))?,
    );
    let (family, Described { mut parts, mut stored, export, is_partial }) =
        families::describe(&file, &source.input, language_only)?;
    if is_partial {
        export::attach_processor(source, &mut file)?;
    }
    if family.architecture.is_some() {
        parts.config = Some(file);
    } else if parts.decoder.is_some() {
        parts.export = Some(export::with_own_code(source, file, &stored, export)?);
    }
    stored.files = weight_files(source)?;
    stored.ignore.extend(["*.rotary_emb.inv_freq", "*.position_ids"].map(str::to_owned));
    let present = [
        parts.vision.as_ref().map(|_| Part::Vision),
        parts.connector.as_ref().map(|_| Part::Connector),
        parts.encoder.as_ref().map(|_| Part::Encoder),
        parts.decoder.as_ref().map(|_| Part::Decoder),
    ];
    let present = present.into_iter().flatten().collect();
    parts.pretrained = Some(Pretrained::new(&source.input, present, Some(stored)));
    Ok(parts)
}

fn no_config(source: &BoundSource) -> Problem {
    let is_adapter = matches!(recipec_sdk::read_object(source, "adapter_config.json"), Ok(Some(_)));
    let (message, hint) = match &*source.kind {
        "file" => ("this is one file, not a model", "bind the folder that holds it"),
        _ if is_adapter => {
            ("this is an adapter, not a model", "bind it as `adapter`, and its base as `model`")
        }
        _ => ("there is no config.json", "bind a model's folder, hf:ORG/REPO or an earlier run"),
    };
    Problem::error(Code::MissingInput, message).at(&source.input).hint(hint)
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
