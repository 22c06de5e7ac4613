//! One file for each family. A new one is added to the list here.

use recipec_sdk::Result;
use serde_json::Value;

use crate::config::Config;
use crate::family::{Described, Family};
use crate::quantization;
use crate::tensors::renames;

mod clip;
mod deepseek_v2;
mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma3_vision;
mod gemma4;
mod gemma4_vision;
mod glm4_moe;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod idefics3;
mod lfm2;
mod llama;
mod llava;
mod llava_next;
mod ministral3;
mod mistral;
mod mistral3;
mod mixtral;
mod molmo;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen2_5_vl;
mod qwen2_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_5_vision;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod qwen3_vl_moe;
mod siglip;
mod smollm3;
mod smolvlm;
mod t5;

/// A model without a source is exported as the first that fits it.
pub const FAMILIES: &[&Family] = &[
    &gpt2::FAMILY,
    &llama::FAMILY,
    &mistral::FAMILY,
    &mixtral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &qwen3_moe::FAMILY,
    &qwen3_next::FAMILY,
    &qwen3_5::FAMILY,
    &qwen3_5_moe::FAMILY,
    &gemma2::FAMILY,
    &gemma3::FAMILY,
    &gemma4::FAMILY,
    &phi3::FAMILY,
    &ministral3::FAMILY,
    &olmo2::FAMILY,
    &olmo3::FAMILY,
    &smollm3::FAMILY,
    &gpt_neox::FAMILY,
    &gpt_oss::FAMILY,
    &deepseek_v2::FAMILY,
    &deepseek_v3::FAMILY,
    &glm4_moe::FAMILY,
    &lfm2::FAMILY,
    &nemotron_h::FAMILY,
    &t5::FAMILY,
    &clip::FAMILY,
    &siglip::FAMILY,
    &llava::FAMILY,
    &llava_next::FAMILY,
    &idefics3::FAMILY,
    &smolvlm::FAMILY,
    &qwen2_vl::FAMILY,
    &qwen2_5_vl::FAMILY,
    &qwen3_vl::FAMILY,
    &qwen3_vl_moe::FAMILY,
    &qwen3_5_vision::DENSE,
    &qwen3_5_vision::MOE,
    &gemma3_vision::FAMILY,
    &gemma4_vision::FAMILY,
    &mistral3::FAMILY,
    &molmo::FAMILY,
];

/// The family that a config names, among those that are `wanted`. Otherwise it is refused.
fn named(
    config: &Config,
    usual: &'static str,
    wanted: fn(&Family) -> bool,
) -> Option<&'static Family> {
    let families = || FAMILIES.iter().copied().filter(|family| wanted(family));
    let name = config.text("model_type", usual);
    let found = families().find(|family| family.model_types.contains(&name));
    if found.is_none() {
        let names = Vec::from_iter(families().map(|family| family.model_types[0]));
        config.refuse("model_type", &choices(name, names));
    }
    found
}

/// The families whose names are nearest come first.
fn choices(name: &str, mut names: Vec<&str>) -> String {
    let likeness = |known: &str| strsim::jaro_winkler(&name.to_lowercase(), known);
    names.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    let near = names.iter().take(3).take_while(|known| likeness(known) >= 0.75).count();
    let (nearest, others) = names.split_at_mut(near);
    others.sort_unstable();
    match near {
        0 => format!("the families are {}", others.join(", ")),
        _ => format!(
            "the nearest families are {}; the others are {}",
            nearest.join(", "),
            others.join(", ")
        ),
    }
}

/// `input` is what messages call the model.
pub fn describe(
    file: &Value,
    input: &str,
    language_only: bool,
) -> Result<(&'static Family, Described)> {
    let config = Config::new(file, input);
    let found = named(&config, "", |_| true).map(|family| {
        let mut described = (family.read)(&config);
        described.stored.quantization = quantization::read(&config);
        if language_only && family.architecture.is_some() {
            described.keep_language_model();
        }
        (family, described)
    });
    config.finish()?;
    Ok(found.expect("an unknown family has been refused"))
}

/// The language model in a config's `text_config`. Its tensors' names get these prefixes.
fn language_model(config: &Config, usual: &'static str, body: &str, head: &str) -> Described {
    let config = config.section("text_config");
    let family = named(&config, usual, |family| family.can_be_nested);
    let mut described = family.map(|family| (family.read)(&config)).unwrap_or_default();
    if let Some(decoder) = &mut described.parts.decoder {
        decoder.family = family.map(|family| family.model_types[0].to_owned());
    }
    described.nested(body, head)
}

/// The same in a checkpoint whose parts are `language_model`, `vision_tower` and
/// `multi_modal_projector`. Releases of transformers have saved four layouts of those.
fn llava_language_model(config: &Config, usual: &'static str, tower: &str) -> Described {
    let mut described = language_model(config, usual, "language_model.model.", "language_model.");
    described.stored.renames = renames([
        ["vision_tower.vision_model.", tower],
        ["vision_tower.", tower],
        ["model.vision_tower.vision_model.", tower],
        ["model.vision_tower.", tower],
        ["model.language_model.", "language_model.model."],
        ["model.multi_modal_projector.", "multi_modal_projector."],
        ["lm_head.", "language_model.lm_head."],
    ]);
    described.export.module_renames = renames([
        ["language_model.model.", "model.language_model."],
        ["language_model.lm_head", "lm_head"],
        ["multi_modal_projector.", "model.multi_modal_projector."],
        [tower, "model.vision_tower."],
    ]);
    described
}

/// The same section, as a config of its own.
pub fn text_config(file: &Value) -> Option<Value> {
    let mut section = file.get("text_config")?.as_object()?.clone();
    if !section.contains_key("model_type") {
        let decoder = describe(file, "", true).ok()?.1.parts.decoder?;
        section.insert("model_type".to_owned(), decoder.family?.into());
    }
    Some(section.into())
}
