//! What a recipe can ask of the plugin.

use recipec_sdk::schema::{DeepGray, Orientation};
use serde::Deserialize;
use serde_json::{Map, Value};

/// They change the settings themselves, so that an export states them too.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The settings, where there is no source to read them from.
    pub config: Map<String, Value>,
    pub tiling: Option<bool>,
    /// Whether to centre the picture on a square of the mean colour first.
    pub pad: Option<bool>,
    pub max_pixels: Option<u32>,
    pub orientation: Option<Orientation>,
    pub deep_gray: Option<DeepGray>,
    /// For a tower that leaves its model: one tile, and none of that model's tokens.
    pub tower_only: bool,
}
