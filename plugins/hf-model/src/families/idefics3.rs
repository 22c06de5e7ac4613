//! Idefics3: SigLIP's tower, squares of patches laid side by side, and a language model.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{Connector, Export, Model};
use serde_json::{Value, json};

use super::language_model;
use crate::config::Config;
use crate::family::{Described, Family};
use crate::processor;
use crate::tensors::rules;
use crate::tower::{self, Kind};

pub const FAMILY: Family = Family {
    write,
    complete,
    ..Family::new(&["idefics3"], Some("Idefics3ForConditionalGeneration"), read)
};

pub(super) fn read(config: &Config) -> Described {
    config.ignore("image_seq_len");
    let mut vision = tower::read(&config.section("vision_config"), Kind::Idefics3);
    vision.features.final_norm = true;
    let mut connector = Connector::default();
    connector.merge = config.size("scale_factor", 2);
    let mut described = language_model(config, "llama", "model.text_model.", "");
    described.tie_head(config.flag("tie_word_embeddings", false));

    let projection =
        rules("model.connector.", "connector.", &[("modality_projection.proj", "input")]);
    described
        .stored
        .tensors
        .splice(..0, tower::tensors("model.vision_model.").into_iter().chain(projection));
    described.with_tower(vision, connector, [])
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
    complete_for("Idefics3Processor", request, config, export)
}

pub(super) fn complete_for(
    class: &str,
    request: &ExportRequest,
    config: &mut Value,
    export: &mut Export,
) -> Option<()> {
    let facts = json!({ "image_seq_len": request.export.tokens_per_tile() });
    config["image_token_id"] = processor::export(request, export, class, facts)?.into();
    config["pad_token_id"] = request.tokenizer.special.pad.into();
    Some(())
}
