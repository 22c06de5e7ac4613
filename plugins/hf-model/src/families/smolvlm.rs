//! SmolVLM2. For still pictures it is Idefics3.

use super::idefics3;
use crate::config::Config;
use crate::family::{Described, Family};

pub const FAMILY: Family = Family::multimodal(
    &["smolvlm"],
    "SmolVLMForConditionalGeneration",
    read,
    |request, config, export| idefics3::complete_for("SmolVLMProcessor", request, config, export),
);

fn read(config: &Config) -> Described {
    config.ignore("use_reentrant_checkpointing");
    idefics3::read(config)
}
