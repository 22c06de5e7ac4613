use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The settings that serve a model and have no part in training it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub struct SourceSettings {
    /// Its `generation_config.json`.
    pub generation: Map<String, Value>,
    /// From its `tokenizer_config.json`: lengths, sides and the names of further tokens.
    pub tokenizer: Map<String, Value>,
    /// Its chat templates besides the default one, by name.
    pub templates: BTreeMap<String, String>,
    /// Its SentencePiece model, in base64. llama.cpp takes the pieces' scores from it.
    pub sentencepiece: Option<String>,
}
