//! A plan's tokenizer in the form of `tokenizer.json`.

use recipec_plan::schema::{Codec, Tokenizer};
use serde_json::{Map, Value, json};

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
pub fn bytes_pipeline() -> Map<String, Value> {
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
