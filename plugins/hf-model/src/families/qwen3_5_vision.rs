//! Qwen3.5 whole: its text model behind Qwen3-VL's tower, without the further mergers.

use super::language_model;
use super::qwen3_vl::{BODY, complete, joined};
use crate::config::Config;
use crate::family::{Described, Family};

pub const DENSE: Family = Family::multimodal(
    &["qwen3_5"],
    "Qwen3_5ForConditionalGeneration",
    |config| read(config, "qwen3_5_text"),
    complete,
);
pub const MOE: Family = Family::multimodal(
    &["qwen3_5_moe"],
    "Qwen3_5MoeForConditionalGeneration",
    |config| read(config, "qwen3_5_moe_text"),
    complete,
);

fn read(config: &Config, text_type: &'static str) -> Described {
    joined(config, language_model(config, text_type, BODY, ""), [11, 11, 10], false)
}
