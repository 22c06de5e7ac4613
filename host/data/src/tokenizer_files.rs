//! A plan's tokenizer as the files that Hugging Face's libraries read.

use recipec_plan::schema::{Codec, Tokenizer};
use serde_json::{Map, Value, json};

use crate::TextCodec;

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

pub(crate) fn tokenizer_json(spec: &Tokenizer) -> Value {
    let pipeline = match &spec.codec {
        Codec::HuggingFace { pipeline } => pipeline,
        Codec::Bytes | Codec::Table(_) => &bytes_pipeline(),
    };
    let mut file = json!({ "version": "1.0", "added_tokens": spec.added_tokens });
    for stage in ["normalizer", "pre_tokenizer", "post_processor", "decoder", "model"] {
        file[stage] = pipeline.get(stage).cloned().unwrap_or(Value::Null);
    }
    file
}

/// Byte-level BPE without merges. It spells each byte that is not a visible character as a
/// letter from U+0100 on.
fn bytes_pipeline() -> Map<String, Value> {
    let mut spare = '\u{100}'..;
    let spell = |byte: u8| {
        let is_visible = matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let letter = if is_visible { Some(char::from(byte)) } else { spare.next() };
        (letter.into_iter().collect(), Value::from(byte))
    };
    let vocab: Map<String, Value> = (0..=u8::MAX).map(spell).collect();
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
    Map::from_iter([
        ("pre_tokenizer".into(), level.clone()),
        ("decoder".into(), level),
        ("model".into(), model),
    ])
}
