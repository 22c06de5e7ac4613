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
    /// The type of its weights, which an export has unless told otherwise; f32 if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<Dtype>,
    /// The type of a teacher's weights, for the memory estimate; f32 if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub teacher_dtype: Option<Dtype>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Dtype {
    F32,
    Bf16,
    F16,
}

impl Dtype {
    pub const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::F16];

    /// As a `config.json` has it.
    pub fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
        }
    }
}
