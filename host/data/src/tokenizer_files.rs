//! A plan's tokenizer as the files that Hugging Face's libraries read.

use recipec_plan::schema::{Codec, Tokenizer};
use serde_json::{Map, Value, json};

use crate::TextCodec;

/// `tokenizer.json` and `tokenizer_config.json`, by name; for a table, `columns.json`.
pub fn tokenizer_files(codec: &TextCodec) -> Vec<(&'static str, String)> {
    if let Codec::Table(table) = &codec.spec().codec {
        return vec![("columns.json", format!("{:#}\n", json!(table)))];
    }
    // The generic class follows tokenizer.json, where a family's own class may rebuild it.
    let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false });
    config["model_input_names"] = json!(["input_ids", "attention_mask"]);
    codec.special_tokens().into_iter().for_each(|(name, token)| config[name] = token.into());
    vec![
        ("tokenizer.json", tokenizer_json(codec.spec())),
        ("tokenizer_config.json", format!("{config:#}\n")),
    ]
}

pub(crate) fn tokenizer_json(spec: &Tokenizer) -> String {
    let pipeline = match &spec.codec {
        Codec::HuggingFace { pipeline } => pipeline,
        Codec::Bytes | Codec::Table(_) => &bytes_pipeline(),
    };
    let mut file = json!({ "version": "1.0", "added_tokens": spec.added_tokens });
    for stage in ["normalizer", "pre_tokenizer", "post_processor", "decoder", "model"] {
        file[stage] = pipeline.get(stage).cloned().unwrap_or(Value::Null);
    }
    file.to_string()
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
