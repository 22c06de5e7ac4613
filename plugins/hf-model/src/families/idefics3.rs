//! Idefics3: SigLIP's tower, squares of patches laid side by side, and a language model.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{Connector, Export, Model};
use serde_json::{Value, json};

use super::language_model;
use crate::config::Config;
use crate::family::{Described, Family};
use crate::tensors::rules;
use crate::tower::{self, Kind};

pub const FAMILY: Family = Family {
    write,
    complete,
    ..Family::new(&["idefics3"], Some("Idefics3ForConditionalGeneration"), read)
};

fn read(config: &Config) -> Described {
    config.ignore("image_seq_len");
    let mut vision = tower::read(&config.section("vision_config"), Kind::Idefics3);
    vision.features.final_norm = true;
    let mut connector = Connector::default();
    connector.merge = config.size("scale_factor", 2);
    let text = language_model(config, "llama", "model.text_model.", "");
    let tied_head = config.flag("tie_word_embeddings", false);

    let Described { mut parts, mut stored, export, .. } = Described::default();
    parts.vision = Some(vision);
    parts.connector = Some(connector);
    parts.decoder = text.parts.decoder;
    parts.decoder.iter_mut().for_each(|decoder| decoder.tied_head = tied_head);
    stored.tensors = tower::tensors("model.vision_model.");
    stored.tensors.extend(rules(
        "model.connector.",
        "connector.",
        &[("modality_projection.proj", "input")],
    ));
    stored.tensors.extend(text.stored.tensors);
    stored.ignore.push("lm_head".to_owned());
    Described::new(parts, stored, export)
}

fn write(model: &Model) -> Option<Value> {
    let mut tower = tower::written(model.vision.as_ref()?)?;
    tower["model_type"] = "idefics3_vision".into();
    Some(json!({
        "scale_factor": model.connector.as_ref()?.merge,
        "tie_word_embeddings": model.decoder.tied_head,
        "vision_config": tower,
    }))
}

fn complete(request: &ExportRequest, config: &mut Value, export: &mut Export) -> Option<()> {
    let ExportRequest { export: model, tokenizer, processor, .. } = request;
    config["image_token_id"] = json!(tokenizer.added.get(&processor.as_ref()?.token)?);
    config["pad_token_id"] = tokenizer.special.pad.into();
    let processor =
        json!({ "processor_class": "Idefics3Processor", "image_seq_len": model.tokens_per_tile() });
    export.files.insert("processor_config.json".to_owned(), processor);
    Some(())
}
