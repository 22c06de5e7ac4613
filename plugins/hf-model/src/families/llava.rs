//! LLaVA-1.5: a CLIP or SigLIP tower, an MLP and a language model.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{Activation, Connector, Export, Model, Vision};
use serde_json::{Value, json};

use super::language_model;
use crate::config::{Config, activation_name};
use crate::family::{Described, Family};
use crate::tensors::{renames, rules};
use crate::tower::{self, Kind};

pub const FAMILY: Family = Family {
    write,
    complete,
    ..Family::new(&["llava"], Some("LlavaForConditionalGeneration"), read)
};

fn read(config: &Config) -> Described {
    let Described { mut parts, mut stored, mut export, .. } = Described::default();
    // The tokenizer and the parts decide these.
    config.ignore("image_token_index image_seq_length hidden_size");
    let tower = config.section("vision_config");
    let kind = match tower.text("model_type", "clip_vision_model") {
        "clip_vision_model" => Kind::Clip,
        "siglip_vision_model" => Kind::Siglip,
        _ => {
            tower.refuse("model_type", "the tower must be CLIP's or SigLIP's");
            Kind::Clip
        }
    };
    let mut vision = tower::read(&tower, kind);
    // It counts the embeddings as output 0, or goes back from the last block as -1.
    let layers = vision.blocks.layers as i64;
    let skipped = |value: &Value| {
        let layer = value.as_i64()?;
        Some(if layer < 0 { -1 - layer } else { layers - layer })
            .filter(|skipped| (0..=layers).contains(skipped))
    };
    vision.features.skipped_layers = config
        .read("vision_feature_layer", "one of the tower's layers", skipped)
        .unwrap_or(1) as usize;
    let drops_first = |value: &Value| {
        ["full", "default"].iter().position(|name| value == name).map(|index| index == 1)
    };
    vision.features.drop_first = config
        .read("vision_feature_select_strategy", "default or full", drops_first)
        .unwrap_or(true);

    let mut connector = Connector::default();
    connector.activation = Some(config.activation("projector_hidden_act", Activation::Gelu));
    connector.bias = config.flag("multimodal_projector_bias", true);
    let text = language_model(config, "llama", "language_model.model.", "language_model.");
    let tied_head = config.flag("tie_word_embeddings", false);
    parts.vision = Some(vision);
    parts.connector = Some(connector);
    parts.decoder = text.parts.decoder;
    parts.decoder.iter_mut().for_each(|decoder| decoder.tied_head |= tied_head);

    let projector = [("linear_1", "input"), ("linear_2", "output")];
    stored.tensors = tower::tensors("vision_tower.vision_model.");
    stored.tensors.extend(rules("multi_modal_projector.", "connector.", &projector));
    stored.tensors.extend(text.stored.tensors);
    // Releases of transformers have saved four layouts.
    stored.renames = renames([
        ["vision_tower.vision_model.", "vision_tower.vision_model."],
        ["vision_tower.", "vision_tower.vision_model."],
        ["model.vision_tower.vision_model.", "vision_tower.vision_model."],
        ["model.vision_tower.", "vision_tower.vision_model."],
        ["model.language_model.", "language_model.model."],
        ["model.multi_modal_projector.", "multi_modal_projector."],
        ["lm_head.", "language_model.lm_head."],
    ]);
    stored.ignore =
        ["vision_tower.vision_model.head", "language_model.lm_head"].map(str::to_owned).into();
    export.module_renames = renames([
        ["language_model.model.", "model.language_model."],
        ["language_model.lm_head", "lm_head"],
        ["multi_modal_projector.", "model.multi_modal_projector."],
        ["vision_tower.vision_model.", "model.vision_tower."],
    ]);
    Described::new(parts, stored, export)
}

fn strategy(vision: &Vision) -> &'static str {
    if vision.features.drop_first { "default" } else { "full" }
}

fn write(model: &Model) -> Option<Value> {
    let (vision, connector) = model.vision.as_ref().zip(model.connector.as_ref())?;
    Some(json!({
        "projector_hidden_act": activation_name(connector.activation?)?,
        "multimodal_projector_bias": connector.bias,
        "vision_feature_layer": -1 - vision.features.skipped_layers as i64,
        "vision_feature_select_strategy": strategy(vision),
        "tie_word_embeddings": model.decoder.tied_head,
        "vision_config": tower::written(vision)?,
    }))
}

fn complete(request: &ExportRequest, config: &mut Value, export: &mut Export) -> Option<()> {
    let ExportRequest { export: model, tokenizer, processor, .. } = request;
    let vision = model.vision.as_ref()?;
    let token = &processor.as_ref()?.token;
    // It is another name for the same.
    config.as_object_mut()?.shift_remove("image_token_id");
    config["image_token_index"] = json!(tokenizer.added.get(token)?);
    config["image_seq_length"] = model.tokens_per_tile().into();
    // SigLIP's pooling head is not loaded, and so not exported.
    if !vision.class_token {
        config["vision_config"]["vision_use_head"] = false.into();
    }
    let processor = json!({
        "processor_class": "LlavaProcessor",
        "image_token": token,
        "patch_size": vision.patch_size,
        "num_additional_image_tokens": u8::from(vision.class_token),
        "vision_feature_select_strategy": strategy(vision),
    });
    export.files.insert("processor_config.json".to_owned(), processor);
    Some(())
}
