//! Rotary positions in a config.

use recipec_sdk::schema::{Positions, RopeScaling};
use serde_json::{Value, json};

use crate::config::Config;

/// transformers 4 and 5 spell these settings differently.
pub fn positions(config: &Config, usual_base: f64, max_len: usize) -> Positions {
    let rope = config.section(config.either("rope_parameters", "rope_scaling"));
    config.require("partial_rotary_factor", 1.0);
    let base = rope.number("rope_theta", config.number("rope_theta", usual_base));
    Positions::scaled_rope(base, Some(max_len), scaling(&rope, max_len))
}

/// Of one section of RoPE parameters.
pub fn scaling(rope: &Config, max_len: usize) -> Option<RopeScaling> {
    rope.require("partial_rotary_factor", 1.0);
    let key = rope.either("type", "rope_type");
    // Plain RoPE passes over it.
    rope.ignore("factor");
    match rope.text(key, "default") {
        "default" => None,
        "linear" if rope.has("factor") => Some(RopeScaling::linear(rope.number("factor", 1.0))),
        "llama3" => {
            let length = rope.size("original_max_position_embeddings", max_len) as f64;
            let shortest = length / rope.number("high_freq_factor", 4.0);
            let longest = length / rope.number("low_freq_factor", 1.0);
            Some(RopeScaling::new(rope.number("factor", 8.0), shortest, longest))
        }
        _ => {
            rope.refuse(key, "only plain RoPE, linear scaling by a `factor` and Llama 3's scaling are implemented");
            None
        }
    }
}

/// `rope_scaling` as transformers 4 spells it, which 5 reads too.
pub fn written(scaling: RopeScaling) -> Value {
    if scaling == RopeScaling::linear(scaling.factor) {
        return json!({ "rope_type": "linear", "factor": scaling.factor });
    }
    let length = scaling.longest.round();
    json!({
        "rope_type": "llama3",
        "factor": scaling.factor,
        "low_freq_factor": length / scaling.longest,
        "high_freq_factor": length / scaling.shortest,
        "original_max_position_embeddings": length as u64,
    })
}
