use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{MAX_SIZE, Reader};

/// How inputs become training samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Data {
    pub reader: Reader,
    /// The edition of the rules by which records are read, split and supervised. `build` writes
    /// the latest, which is 2, whatever the recipe says. 1 is release 0.1.0's.
    #[serde(default = "first_rules")]
    #[schemars(range(min = 1, max = Data::LATEST_RULES))]
    pub rules: u32,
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
    /// Whether a held-out file may be trained on too, as to see that a model can learn it by heart.
    #[serde(default)]
    pub allow_overlap: bool,
    /// Blends text or conversations: each source of the training input is drawn from in proportion to its weight.
    /// Null pools the sources.
    #[serde(default)]
    pub weights: Option<Vec<f64>>,
    /// Takes only the first so many conversations of each training source; null takes all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_records: Option<u64>,
    /// Tokens in one sample. A longer conversation, source or target loses its end.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub seq_len: usize,
    #[serde(default)]
    pub fields: Fields,
    /// The encoding of text files without a byte-order mark, such as `windows-1252`.
    #[serde(default = "default_encoding")]
    pub encoding: String,
    /// What divides the cells of CSV files; null takes what divides their first rows most evenly.
    #[serde(default)]
    pub delimiter: Option<String>,
    /// What to do with a record that cannot be used.
    #[serde(default)]
    pub on_bad_sample: OnBadSample,
    /// Tries only this many conversations of each source before training, spread evenly; null
    /// tries them all.
    #[serde(default)]
    #[schemars(range(min = 1))]
    pub scan_samples: Option<u64>,
    /// After such a scan, a bad conversation gets no weight. The run saves and stops once it has
    /// met more than this many since it last started.
    #[serde(default = "default_max_bad_samples")]
    pub max_bad_samples: u64,
}

fn first_rules() -> u32 {
    1
}

fn default_max_bad_samples() -> u64 {
    100
}

fn default_split() -> String {
    "100".to_owned()
}

fn default_encoding() -> String {
    "utf-8".to_owned()
}

impl Data {
    #[doc(hidden)]
    pub const LATEST_RULES: u32 = 2;

    pub fn new(reader: Reader, train: impl Into<String>, seq_len: usize) -> Self {
        Self {
            reader,
            rules: Self::LATEST_RULES,
            train: train.into(),
            validation: None,
            test: None,
            split: default_split(),
            allow_overlap: false,
            weights: None,
            max_records: None,
            seq_len,
            fields: Fields::default(),
            encoding: default_encoding(),
            delimiter: None,
            on_bad_sample: OnBadSample::default(),
            scan_samples: None,
            max_bad_samples: default_max_bad_samples(),
        }
    }

    #[doc(hidden)]
    pub fn has_first_rules(&self) -> bool {
        self.rules == first_rules()
    }

    /// The input names for training, validation and test.
    pub fn inputs(&self) -> [Option<&str>; 3] {
        [Some(&self.train), self.validation.as_deref(), self.test.as_deref()]
    }
}

/// Which field of a record plays which part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Fields {
    /// The field that holds a document.
    pub text: String,
    /// The field of a record, or the part of a WebDataset sample, that holds its picture. It is
    /// written as in Energon's `field_map`, which it overrides: `jpg,png` or `json[0][value]`.
    pub image: Option<String>,
    /// Likewise, a caption.
    pub caption: Option<String>,
    /// Likewise, a question or a list of them.
    pub context: Option<String>,
    /// Likewise, the answer or answers to `context`. In a pair, the chosen one.
    pub answers: Option<String>,
    /// Likewise, a pair's rejected answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected: Option<String>,
    /// Likewise, whether an answer without a pair is a good one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Fields of a conversation's record that are passed over, whatever their names would mean.
    pub ignore: Vec<String>,
}

impl Default for Fields {
    fn default() -> Self {
        Self {
            text: "text".to_owned(),
            image: None,
            caption: None,
            context: None,
            answers: None,
            rejected: None,
            label: None,
            ignore: Vec::new(),
        }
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
