use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{MAX_SIZE, Table};

/// A whole tokenizer. The host implements it natively.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Tokenizer {
    /// One more than the highest id, added tokens included.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub vocab_size: usize,
    #[serde(default)]
    pub special: SpecialTokens,
    /// Whether each document and prompt starts with `special.bos`.
    #[serde(default)]
    pub add_bos: bool,
    /// Tokens that are matched in the text before the rest is encoded.
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    /// The model's own Jinja template for conversations.
    #[serde(default)]
    pub chat_template: Option<String>,
    pub codec: Codec,
}

impl Tokenizer {
    pub fn new(codec: Codec, vocab_size: usize) -> Self {
        let special = SpecialTokens::default();
        Self {
            vocab_size,
            special,
            add_bos: false,
            added_tokens: Vec::new(),
            chat_template: None,
            codec,
        }
    }

    pub fn added_id(&self, content: &str) -> Option<u32> {
        self.added_tokens.iter().find(|token| token.content == content).map(|token| token.id)
    }
}

/// How ordinary text becomes ids.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Codec {
    /// Ids 0 to 255 are the bytes of the UTF-8 text.
    Bytes,
    HuggingFace {
        /// The `normalizer`, `pre_tokenizer`, `model`, `post_processor` and `decoder` of a
        /// `tokenizer.json`.
        pipeline: Map<String, Value>,
    },
    /// Codes the cells of a table, not text.
    Table(Table),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct SpecialTokens {
    /// Begins a text.
    pub bos: Option<u32>,
    /// Ends each document.
    pub eos: Option<u32>,
    /// Fills a row in other trainers. recipec never pads.
    pub pad: Option<u32>,
    /// Stands for unknown text.
    pub unk: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct AddedToken {
    /// The token's id.
    pub id: u32,
    /// The text that it matches.
    pub content: String,
    /// Whether it is a control token, not text.
    #[serde(default)]
    pub special: bool,
    /// Whether it matches only as a whole word.
    #[serde(default)]
    pub single_word: bool,
    /// Whether it swallows the white space before it.
    #[serde(default)]
    pub lstrip: bool,
    /// Whether it swallows the white space after it.
    #[serde(default)]
    pub rstrip: bool,
    /// Whether it is matched after normalisation.
    #[serde(default)]
    pub normalized: bool,
}

impl AddedToken {
    pub fn special(id: u32, content: impl Into<String>) -> Self {
        Self { id, content: content.into(), special: true, ..Self::default() }
    }
}
