//! LLaVA-1.5: a CLIP or SigLIP tower, an MLP and a language model.

use std::sync::LazyLock;

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{Activation, Connector, Export, Model, Vision};
use serde_json::{Value, json};

use super::llava_language_model;
use crate::config::{Config, activation_name};
use crate::family::{Described, Family};
use crate::processor;
use crate::tensors::rules;
use crate::tower::{self, Kind};

pub const FAMILY: Family = Family {
    write,
    complete,
    ..Family::new(&["llava"], Some("LlavaForConditionalGeneration"), read)
};

pub(super) const TOWER: &str = "vision_tower.vision_model.";

static CLIP_LARGE: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 336,
        "patch_size": 14,
    })
});

pub(super) fn read(config: &Config) -> Described {
    // The tokenizer and the parts decide these.
    config.ignore("image_token_index image_seq_length hidden_size");
    let tower = config.section_or("vision_config", &CLIP_LARGE);
    let kind = match tower.text("model_type", "clip_vision_model") {
        "clip_vision_model" => Kind::Clip,
        "siglip_vision_model" => Kind::Siglip,
        _ => {
            tower.refuse("model_type", "the tower must be CLIP's or SigLIP's");
            Kind::Clip
        }
    };
    let mut vision = tower::read(&tower, kind);
    vision.features.skipped_layers = tower::skipped_layers(config, vision.blocks.layers, 1);
    let drops_first = |value: &Value| {
        ["full", "default"].iter().position(|name| value == name).map(|index| index == 1)
    };
    vision.features.drop_first = config
        .read("vision_feature_select_strategy", "default or full", drops_first)
        .unwrap_or(true);

    let mut connector = Connector::default();
    connector.activation = Some(config.activation("projector_hidden_act", Activation::Gelu));
    connector.bias = config.flag("multimodal_projector_bias", true);
    let mut described = llava_language_model(config, "llama", TOWER);
    let tied_head = config.flag("tie_word_embeddings", false);
    described.parts.decoder.iter_mut().for_each(|decoder| decoder.tied_head |= tied_head);

    let projector = [("linear_1", "input"), ("linear_2", "output")];
    let own = tower::tensors(TOWER).into_iter().chain(rules(
        "multi_modal_projector.",
        "connector.",
        &projector,
    ));
    described.stored.tensors.splice(..0, own);
    described.stored.ignore.insert(0, format!("{TOWER}head"));
    described.with_tower(vision, connector, [])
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
    complete_for("LlavaProcessor", request, config, export)
}

pub(super) fn complete_for(
    class: &str,
    request: &ExportRequest,
    config: &mut Value,
    export: &mut Export,
) -> Option<()> {
    let vision = request.export.vision.as_ref()?;
    let facts = json!({
        "image_token": request.processor.as_ref()?.token,
        "patch_size": vision.patch_size,
        "num_additional_image_tokens": u8::from(vision.class_token),
        "vision_feature_select_strategy": strategy(vision),
    });
    processor::set_token_index(config, processor::export(request, export, class, facts)?)?;
    config["image_seq_length"] = request.export.tokens_per_tile().into();
    // SigLIP's pooling head is not loaded, and so not exported.
    if !vision.class_token {
        config["vision_config"]["vision_use_head"] = false.into();
    }
    Some(())
}
