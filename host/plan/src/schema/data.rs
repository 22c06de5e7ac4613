use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_SIZE;

/// How inputs become training samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Data {
    pub reader: Reader,
    /// The input that holds the training data.
    pub train: String,
    /// An input of validation data, in place of a share of `split`.
    #[serde(default)]
    pub validation: Option<String>,
    /// An input of test data, in place of a share of `split`.
    #[serde(default)]
    pub test: Option<String>,
    /// Shares of the training input for training, validation and test, as `"90,5,5"`. A zero or
    /// absent share turns that split off.
    #[serde(default = "default_split")]
    pub split: String,
    /// Tokens in one sample.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub seq_len: usize,
    #[serde(default)]
    pub fields: Fields,
    /// The encoding of text files without a byte-order mark, such as `windows-1252`.
    #[serde(default = "default_encoding")]
    pub encoding: String,
    /// What to do with a record that cannot be used.
    #[serde(default)]
    pub on_bad_sample: OnBadSample,
}

fn default_split() -> String {
    "100".to_owned()
}

fn default_encoding() -> String {
    "utf-8".to_owned()
}

impl Data {
    pub fn new(reader: Reader, train: impl Into<String>, seq_len: usize) -> Self {
        Self {
            reader,
            train: train.into(),
            validation: None,
            test: None,
            split: default_split(),
            seq_len,
            fields: Fields::default(),
            encoding: default_encoding(),
            on_bad_sample: OnBadSample::default(),
        }
    }

    /// The input names for training, validation and test.
    pub fn inputs(&self) -> [Option<&str>; 3] {
        [Some(&self.train), self.validation.as_deref(), self.test.as_deref()]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Reader {
    /// Documents, joined and cut into windows for pretraining.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Text {
        /// The id of a tokenizer.
        tokenizer: String,
    },
}

impl Reader {
    pub fn text(tokenizer: impl Into<String>) -> Self {
        Self::Text { tokenizer: tokenizer.into() }
    }
}

/// Which field of a record plays which part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Fields {
    /// The field that holds a document.
    pub text: String,
}

impl Default for Fields {
    fn default() -> Self {
        Self { text: "text".to_owned() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum OnBadSample {
    #[default]
    Error,
    Skip,
}
