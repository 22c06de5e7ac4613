//! A plan's tokenizer as the files that Hugging Face's libraries read.

use recipec_plan::schema::Codec;
use serde_json::{Map, Value, json};

use crate::TextCodec;
use crate::tokenizer_json::tokenizer_json;

/// `tokenizer.json` and `tokenizer_config.json`, by name; for a table, `columns.json`.
pub fn tokenizer_files(codec: &TextCodec) -> Vec<(&'static str, String)> {
    if let Codec::Table(table) = &codec.spec().codec {
        return vec![("columns.json", format!("{:#}\n", json!(table)))];
    }
    vec![
        ("tokenizer.json", tokenizer_json(codec.spec()).to_string()),
        ("tokenizer_config.json", format!("{:#}\n", Value::from(tokenizer_config(codec)))),
    ]
}

pub(crate) fn tokenizer_config(codec: &TextCodec) -> Map<String, Value> {
    let fixed = [
        // The generic class follows tokenizer.json, where a family's own class may rebuild it.
        ("tokenizer_class", json!("PreTrainedTokenizerFast")),
        ("clean_up_tokenization_spaces", json!(false)),
        ("model_input_names", json!(["input_ids", "attention_mask"])),
    ];
    let tokens = codec.special_tokens().into_iter().map(|(name, token)| (name, token.into()));
    fixed.into_iter().chain(tokens).map(|(key, value)| (key.to_owned(), value)).collect()
}
