//! One file for each family. A new one is added to the list here.

use recipec_sdk::Result;
use serde_json::Value;

use crate::config::Config;
use crate::family::{Described, Family};

mod clip;
mod gemma3;
mod gpt2;
mod idefics3;
mod llama;
mod llava;
mod mistral;
mod mixtral;
mod molmo;
mod qwen2;
mod qwen3;
mod siglip;
mod t5;

/// A model without a source is exported as the first that fits it.
pub const FAMILIES: &[&Family] = &[
    &gpt2::FAMILY,
    &llama::FAMILY,
    &mistral::FAMILY,
    &mixtral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &gemma3::FAMILY,
    &t5::FAMILY,
    &clip::FAMILY,
    &siglip::FAMILY,
    &llava::FAMILY,
    &idefics3::FAMILY,
    &molmo::FAMILY,
];

const USUAL_TEXT_MODEL: &str = "llama";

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
        config.refuse("model_type", &format!("the families are {}", names.join(", ")));
    }
    found
}

/// `input` is what messages call the model.
pub fn describe(file: &Value, input: &str) -> Result<(&'static Family, Described)> {
    let config = Config::new(file, input);
    config.require("quantization_config", Value::Null);
    let found = named(&config, "", |_| true).map(|family| (family, (family.read)(&config)));
    config.finish()?;
    Ok(found.expect("an unknown family has been refused"))
}

/// The language model in a config's `text_config`. Its tensors' names get these prefixes.
fn language_model(config: &Config, body: &str, head: &str) -> Described {
    let config = config.section("text_config");
    let family = named(&config, USUAL_TEXT_MODEL, |family| family.can_be_nested);
    let mut described = family.map(|family| (family.read)(&config)).unwrap_or_default();
    for rule in &mut described.stored.tensors {
        rule.name = match rule.name.strip_prefix("model.") {
            Some(rest) => format!("{body}{rest}"),
            None => format!("{head}{}", rule.name),
        };
    }
    described
}

/// The same section, as a config of its own.
pub fn text_config(file: &Value) -> Option<Value> {
    let mut section = file.get("text_config")?.as_object()?.clone();
    section.entry("model_type").or_insert(USUAL_TEXT_MODEL.into());
    Some(section.into())
}
