//! Gemma 3 whole: SigLIP, the mean of each square of patches, and one projection. A picture's tokens
//! see each other both ways.

use recipec_sdk::ExportRequest;
use recipec_sdk::schema::{
    Bidirectional, Export, Linear, NormScale, Normalization, TensorRule, nodes,
};
use serde_json::{Value, json};

use super::llava::TOWER;
use super::llava_language_model;
use crate::config::Config;
use crate::family::{Described, Family};
use crate::processor;
use crate::tensors::rules;
use crate::tower::{self, Kind};

pub const FAMILY: Family =
    Family::multimodal(&["gemma3"], "Gemma3ForConditionalGeneration", read, complete);

fn read(config: &Config) -> Described {
    config.ignore("boi_token_index eoi_token_index image_token_index");
    // This class of transformers would not apply it.
    config.section("text_config").require("final_logit_softcapping", Value::Null);
    let mut described = llava_language_model(config, "gemma3_text", TOWER);
    described.tie_head(config.flag("tie_word_embeddings", true));
    described.stored.carried.push(format!("{TOWER}head"));

    let own = config.section("vision_config");
    own.require("model_type", "siglip_vision_model");
    let mut vision = tower::read(&own, Kind::Siglip);
    vision.features.final_norm = true;
    let merge = vision.patches_per_side() / config.size("mm_tokens_per_image", 256).isqrt();
    let width = described.parts.decoder.as_ref().map_or(1, |decoder| decoder.blocks.width);
    let norm = Normalization::rms(vision.blocks.norm.eps).with_scale(NormScale::OnePlusWeight);
    // In transformers it is a bare parameter.
    let output = Linear::new(width).without_adapter();
    let mut connector =
        tower::connector(merge, nodes(|x| x.mean().norm("norm", norm).linear("output", output)));
    connector.bidirectional = Some(Bidirectional::AllLayers);

    let mut projection = TensorRule::new(
        "multi_modal_projector.mm_input_projection_weight",
        vec!["connector.output.weight".to_owned()],
    );
    projection.transposed = true;
    let norm = rules("multi_modal_projector.", "connector.", &[("mm_soft_emb_norm", "norm")]);
    described.with_tower(
        vision,
        connector,
        tower::tensors(TOWER).into_iter().chain(norm).chain([projection]),
    )
}

fn complete(request: &ExportRequest, config: &mut Value, export: &mut Export) -> Option<()> {
    let facts = json!({ "image_seq_length": request.export.tokens_per_tile() });
    processor::set_token_index(
        config,
        processor::export(request, export, "Gemma3Processor", facts)?,
    )
}
