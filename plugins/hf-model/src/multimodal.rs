//! LLaVA-1.5 and Idefics3: a tower, a connector and a Llama-like decoder.

use recipec_sdk::schema::{Activation, Connector, Export, StoredWeights, TensorRule};
use recipec_sdk::{ExportRequest, ModelParts};
use serde_json::{Value, json};

use crate::config::{Config, activation_name};
use crate::tower::{self, Kind};
use crate::{llama, renames, rules};

fn llava_tensors() -> Vec<TensorRule> {
    let connector = rules(
        "multi_modal_projector.",
        "connector.",
        &[("linear_1", "input"), ("linear_2", "output")],
    );
    let decoder = llama::tensors("language_model.model.", "language_model.");
    tower::tensors("vision_tower.vision_model.")
        .into_iter()
        .chain(connector)
        .chain(decoder)
        .collect()
}

fn idefics3_tensors() -> Vec<TensorRule> {
    let connector =
        rules("model.connector.", "connector.", &[("modality_projection.proj", "input")]);
    tower::tensors("model.vision_model.")
        .into_iter()
        .chain(connector)
        .chain(llama::tensors("model.text_model.", ""))
        .collect()
}

pub fn import_llava(config: &Config, parts: &mut ModelParts, stored: &mut StoredWeights) {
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
    let mut vision = tower::import(&tower, kind);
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
    let mut decoder = llama::import(&config.section("text_config"));
    decoder.tied_head |= config.flag("tie_word_embeddings", false);
    (parts.vision, parts.connector, parts.decoder) = (Some(vision), Some(connector), Some(decoder));

    stored.tensors = llava_tensors();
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
}

pub fn import_idefics3(config: &Config, parts: &mut ModelParts, stored: &mut StoredWeights) {
    let mut vision = tower::import(&config.section("vision_config"), Kind::Idefics3);
    config.ignore("image_seq_len");
    vision.features.final_norm = true;
    let mut connector = Connector::default();
    connector.merge = config.size("scale_factor", 2);
    let mut decoder = llama::import(&config.section("text_config"));
    decoder.tied_head = config.flag("tie_word_embeddings", false);
    (parts.vision, parts.connector, parts.decoder) = (Some(vision), Some(connector), Some(decoder));
    stored.tensors = idefics3_tensors();
    stored.ignore.push("lm_head".to_owned());
}

pub fn export(request: &ExportRequest, export: &mut Export) -> Option<Value> {
    let ExportRequest { export: model, tokenizer, processor, .. } = request;
    let (vision, connector, token) =
        (model.vision.as_ref()?, model.connector.as_ref()?, &processor.as_ref()?.token);
    let (kind, mut tower) = tower::export(vision)?;
    let (features, id) = (&vision.features, tokenizer.added.get(token)?);
    let (mut config, processor) = match connector.activation {
        Some(activation) if connector.merge == 1 && !features.final_norm => {
            export.tensors = llava_tensors();
            export.module_renames = renames([
                ["language_model.model.", "model.language_model."],
                ["language_model.lm_head", "lm_head"],
                ["multi_modal_projector.", "model.multi_modal_projector."],
                ["vision_tower.vision_model.", "model.vision_tower."],
            ]);
            if kind == Kind::Siglip {
                tower["vision_use_head"] = false.into();
            }
            let strategy = if features.drop_first { "default" } else { "full" };
            let config = json!({
                "architectures": ["LlavaForConditionalGeneration"],
                "model_type": "llava",
                "image_token_index": id,
                "image_seq_length": model.tokens_per_tile(),
                "projector_hidden_act": activation_name(activation)?,
                "multimodal_projector_bias": connector.bias,
                "vision_feature_layer": -1 - features.skipped_layers as i64,
                "vision_feature_select_strategy": strategy,
            });
            let processor = json!({
                "processor_class": "LlavaProcessor",
                "image_token": token,
                "patch_size": vision.patch_size,
                "num_additional_image_tokens": u8::from(vision.class_token),
                "vision_feature_select_strategy": strategy,
            });
            (config, processor)
        }
        None if kind == Kind::Siglip
            && features.final_norm
            && features.skipped_layers == 0
            && !features.drop_first
            && !connector.bias =>
        {
            export.tensors = idefics3_tensors();
            tower["model_type"] = "idefics3_vision".into();
            let config = json!({
                "architectures": ["Idefics3ForConditionalGeneration"],
                "model_type": "idefics3",
                "image_token_id": id,
                "scale_factor": connector.merge,
                "pad_token_id": tokenizer.special.pad,
            });
            (
                config,
                json!({ "processor_class": "Idefics3Processor", "image_seq_len": model.tokens_per_tile() }),
            )
        }
        _ => return None,
    };
    config["tie_word_embeddings"] = model.decoder.tied_head.into();
    (config["vision_config"], config["text_config"]) = (tower, llama::export(&model.decoder)?);
    export.files.insert("processor_config.json".to_owned(), processor);
    Some(config)
}
