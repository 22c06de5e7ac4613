//! Finds the config of a finished model: its source's, changed as far as the model has changed, or
//! else one that a family writes. Either counts only if it describes that model when it is read.

use recipec_sdk::schema::{Blocks, Export, Model, Positions, StoredWeights};
use recipec_sdk::{BoundSource, ExportRequest, ModelParts, Result};
use serde_json::{Value, json};

use crate::families::{self, FAMILIES};
use crate::family::{Described, Family};
use crate::quantization;

const CONFIG: &str = "config.json";
/// They lead to code, files, classes or encodings that an export does not have.
const DROPPED: [&str; 7] = [
    quantization::KEY,
    "auto_map",
    "custom_pipelines",
    "name_or_path",
    "tokenizer_class",
    "attn_implementation",
    "experts_implementation",
];
const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];
/// Besides a model's code, the files that tell transformers to use that code.
const COPIED: [&str; 6] = [
    "added_tokens.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
];

/// `sources` are the configs of the models that it started from.
pub fn export(request: &ExportRequest, sources: &[Value]) -> Option<Export> {
    let (family, mut config) = find(&request.export, sources, |_| true)?;
    let (_, described) = read_as(&config, &request.export)?;
    let mut export = described.export;
    export.tensors = described.stored.tensors;
    export.carries = !described.stored.carried.is_empty() && has_carried_tensors(&request.export);
    for name in PROCESSOR_FILES.into_iter().filter(|_| described.is_partial) {
        let mut file = config[ModelParts::FILES][name].take();
        tidy(&mut file);
        export.files.extend(file.is_object().then(|| (name.to_owned(), file)));
    }

    tidy(&mut config);
    config["dtype"] = "float32".into();
    let text =
        if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    let special = request.tokenizer.special;
    for (key, id) in [("bos_token_id", special.bos), ("eos_token_id", special.eos)] {
        let id = json!(id);
        if !text[key].as_array().is_some_and(|ids| ids.contains(&id)) {
            text[key] = id;
        }
    }
    if !described.is_partial {
        (family.complete)(request, &mut config, &mut export)?;
        export.files.values_mut().for_each(tidy);
    }
    describes(&config, &request.export).then_some(())?;
    export.files.insert(CONFIG.to_owned(), config);
    Some(export)
}

/// Without the parts that `model` lacks.
fn read_as(config: &Value, model: &Model) -> Option<(&'static Family, Described)> {
    families::describe(config, "", model.vision.is_none()).ok()
}

/// Keeps the processor's files with the config, for an export that carries the image encoder.
pub fn attach_processor(source: &BoundSource, config: &mut Value) -> Result<()> {
    for name in PROCESSOR_FILES {
        if let Some(file) = recipec_sdk::read_object(source, name)? {
            config[ModelParts::FILES][name] = file.into();
        }
    }
    Ok(())
}

fn has_carried_tensors(model: &Model) -> bool {
    matches!(&model.pretrained[..], [only] if only.carried_parameters > 0)
}

fn find(
    model: &Model,
    sources: &[Value],
    wanted: fn(&Family) -> bool,
) -> Option<(&'static Family, Value)> {
    let nested = sources.iter().filter_map(families::text_config);
    let sources = Vec::from_iter(sources.iter().cloned().chain(nested));
    let language_model = Model::new(model.decoder.clone());
    let text_config = model
        .vision
        .as_ref()
        .and_then(|_| find(&language_model, &sources, |family| family.can_be_nested));
    let fresh = FAMILIES.iter().filter_map(|&family| {
        let mut config = (family.write)(model)?;
        config["model_type"] = family.model_types[0].into();
        Some((family, config))
    });
    let candidates = sources.iter().filter_map(|source| updated(source, model));
    candidates.chain(fresh).filter(|(family, _)| wanted(family)).find_map(|(family, mut config)| {
        config["architectures"] = json!([family.architecture?]);
        if model.vision.is_some() && (family.write)(model).is_some() {
            config["text_config"] = text_config.clone()?.1;
        }
        describes(&config, model).then_some((family, config))
    })
}

/// A source's config, with what differs in `model`.
fn updated(source: &Value, model: &Model) -> Option<(&'static Family, Value)> {
    let (family, described) = read_as(source, model)?;
    let original = assembled(described.parts)?;
    (!described.is_partial || has_carried_tensors(model)).then_some(())?;
    if source["text_config"].is_object() && (family.write)(model).is_none() {
        let mut config = source.clone();
        let language_model = Model::new(model.decoder.clone());
        match families::text_config(source).and_then(|text| updated(&text, &language_model)) {
            Some((_, text)) => config["text_config"] = text,
            None => config["text_config"]["vocab_size"] = model.decoder.vocab_size.into(),
        }
        if original.decoder.tied_head != model.decoder.tied_head {
            config["tie_word_embeddings"] = model.decoder.tied_head.into();
        }
        return Some((family, config));
    }
    let stated = |model: &Model| {
        let mut keys = (family.write)(model).unwrap_or(json!({}));
        keys["vocab_size"] = model.decoder.vocab_size.into();
        if keys.get("tie_word_embeddings").is_none() {
            keys["tie_word_embeddings"] = model.decoder.tied_head.into();
        }
        keys
    };
    let old = stated(&original);
    let new = stated(model);
    let mut config = source.clone();
    for (key, value) in new.as_object()?.iter().filter(|(key, value)| old[*key] != **value) {
        config[key] = value.clone();
    }
    Some((family, config))
}

fn assembled(parts: ModelParts) -> Option<Model> {
    let mut model = Model::new(parts.decoder?);
    model.vision = parts.vision;
    model.connector = parts.connector;
    model.encoder = parts.encoder;
    Some(model)
}

fn describes(config: &Value, model: &Model) -> bool {
    let read = read_as(config, model).and_then(|(_, described)| assembled(described.parts));
    read.is_some_and(|read| is_alike(&as_served(&read), &as_served(model)))
}

/// Without what matters only in training. Whether a head is tied, the stored tensors tell.
fn as_served(model: &Model) -> Value {
    let strip = |blocks: &mut Blocks| {
        blocks.set_dropout(0.0);
        blocks.experts_mut().for_each(|experts| experts.balance = 0.0);
    };
    let Model { mut vision, connector, mut encoder, mut decoder, .. } = model.clone();
    if let Some(vision) = &mut vision {
        strip(&mut vision.blocks);
        vision.init_std = 0.0;
    }
    encoder.iter_mut().for_each(|encoder| encoder.set_dropout(0.0));
    strip(&mut decoder.blocks);
    if let Positions::Rope { max_len, .. } = &mut decoder.positions {
        *max_len = None;
    }
    decoder.embedding_dropout = 0.0;
    decoder.init_std = 0.0;
    decoder.added_rows = 0;
    decoder.padding_id = None;
    decoder.tied_head = false;
    decoder.family = None;
    json!([vision, connector, encoder, decoder])
}

/// A number that a config states as a ratio may come back with another last digit.
fn is_alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_alike(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len()
                && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| is_alike(a, b)))
        }
        _ => a.as_f64().zip(b.as_f64()).map_or(a == b, |(a, b)| (a - b).abs() <= 1e-12 * a.abs()),
    }
}

/// Removes private notes, and states the type of the weights wherever the source did.
fn tidy(config: &mut Value) {
    let Some(fields) = config.as_object_mut() else { return };
    fields.retain(|key, _| !key.starts_with('_') && !DROPPED.contains(&&**key));
    for (key, value) in fields {
        match &**key {
            "dtype" | "torch_dtype" => *value = "float32".into(),
            _ if key.ends_with("_config") => tidy(value),
            _ => {}
        }
    }
}

/// Where transformers has no class for a model, an export carries the model's own code, as text.
pub fn with_own_code(
    source: &BoundSource,
    mut config: Value,
    stored: &StoredWeights,
    mut export: Export,
) -> Result<Export> {
    config["torch_dtype"] = "float32".into();
    export.tensors.clone_from(&stored.tensors);
    export.files.insert(CONFIG.to_owned(), config);
    let is_copied = |name: &String| {
        (name.ends_with(".py") && Export::can_hold(name)) || COPIED.contains(&&**name)
    };
    for name in recipec_sdk::entries(source, "")?.into_iter().filter(is_copied) {
        let text = String::from_utf8_lossy(&recipec_sdk::read(source, &name)?).into_owned();
        export.copies.insert(name, text);
    }
    Ok(export)
}
