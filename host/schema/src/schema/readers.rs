use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::one;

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
    /// One conversation for each sample, with its pictures. Only the answers are supervised.
    Conversations(Conversations),
    /// A source and its target for each sample, from lines or Megatron documents of equal number.
    Pairs(Pairs),
    /// The rows of CSV files.
    Table(Rows),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Pairs {
    /// The id of the targets' tokenizer.
    pub tokenizer: String,
    /// The id of the sources' tokenizer.
    pub source_tokenizer: String,
    /// The input that holds the targets of `data.train`.
    pub train: String,
    /// Likewise, of `data.validation`.
    #[serde(default)]
    pub validation: Option<String>,
    /// Likewise, of `data.test`.
    #[serde(default)]
    pub test: Option<String>,
    /// Text that is put before each source.
    #[serde(default)]
    pub prefix: String,
    /// The id that each source starts with, if any. Sources and targets end in their `special.eos`.
    #[serde(default)]
    pub source_start: Option<u32>,
    /// The id that the decoder starts from.
    pub target_start: u32,
    /// The samples of this many global batches are sorted by length and dealt into batches anew.
    #[serde(default = "one::<usize>")]
    #[schemars(range(min = 1, max = 1024))]
    pub bucket_batches: usize,
}

impl Pairs {
    pub fn new(
        source_tokenizer: impl Into<String>,
        tokenizer: impl Into<String>,
        train: impl Into<String>,
        target_start: u32,
    ) -> Self {
        Self {
            tokenizer: tokenizer.into(),
            source_tokenizer: source_tokenizer.into(),
            train: train.into(),
            validation: None,
            test: None,
            prefix: String::new(),
            source_start: None,
            target_start,
            bucket_batches: one(),
        }
    }

    /// The inputs of the targets, in the order of [`Data::inputs`](super::Data::inputs).
    pub fn inputs(&self) -> [Option<&str>; 3] {
        [Some(&self.train), self.validation.as_deref(), self.test.as_deref()]
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Rows {
    /// The id of a tokenizer whose codec is a table.
    pub tokenizer: String,
    /// Rows with the same cell in this column form one sequence, in the file's order. With null,
    /// each row is a sample.
    #[serde(default)]
    pub group_by: Option<String>,
}

impl Rows {
    pub fn new(tokenizer: impl Into<String>, group_by: Option<String>) -> Self {
        Self { tokenizer: tokenizer.into(), group_by }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Conversations {
    /// The id of a tokenizer.
    pub tokenizer: String,
    /// The id of an image processor.
    #[serde(default)]
    pub processor: Option<String>,
    /// The input that holds the picture files which records name.
    #[serde(default)]
    pub images: Option<String>,
    /// A Jinja chat template; null takes the tokenizer's.
    #[serde(default)]
    pub template: Option<String>,
    /// The text that ends an answer; null takes the special token that follows it.
    #[serde(default)]
    pub end_of_turn: Option<String>,
    /// The question that a bare caption answers.
    #[serde(default = "default_caption_prompt")]
    pub caption_prompt: String,
    /// Whether a training sample is as many whole conversations as fit in `seq_len`. They never
    /// attend to each other.
    #[serde(default)]
    pub packing: bool,
}

fn default_caption_prompt() -> String {
    "Describe the image.".to_owned()
}

impl Conversations {
    pub fn new(tokenizer: impl Into<String>) -> Self {
        Self {
            tokenizer: tokenizer.into(),
            processor: None,
            images: None,
            template: None,
            end_of_turn: None,
            caption_prompt: default_caption_prompt(),
            packing: false,
        }
    }
}

impl Reader {
    pub fn text(tokenizer: impl Into<String>) -> Self {
        Self::Text { tokenizer: tokenizer.into() }
    }

    pub fn conversations(&self) -> Option<&Conversations> {
        match self {
            Self::Conversations(reader) => Some(reader),
            _ => None,
        }
    }

    pub fn pairs(&self) -> Option<&Pairs> {
        if let Self::Pairs(reader) = self { Some(reader) } else { None }
    }

    /// The id of the tokenizer of what the decoder reads and writes.
    pub fn tokenizer(&self) -> &str {
        let (Self::Text { tokenizer }
        | Self::Conversations(Conversations { tokenizer, .. })
        | Self::Pairs(Pairs { tokenizer, .. })
        | Self::Table(Rows { tokenizer, .. })) = self;
        tokenizer
    }
}
