//! Remembers the ids of words. The `tokenizers` crate spends most of its time on bookkeeping that
//! it repeats for each occurrence.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use recipec_plan::Result;
use recipec_plan::schema::{AddedToken, Codec, Tokenizer};
use serde_json::{Value, json};

const MOST_WORDS: usize = 1 << 16;
const LONGEST_WORD: usize = 40;

/// Llama 3's pattern, or with `{1,3}` left out Qwen's. No match of it goes on from a visible character to a space.
const PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

type Words = HashMap<Box<str>, Box<[u32]>>;

/// One table for each thread.
pub(crate) struct WordCache(Vec<Mutex<Words>>);

impl WordCache {
    fn new() -> Self {
        Self((0..rayon::current_num_threads()).map(|_| Mutex::default()).collect())
    }

    /// For the pieces that a tokenizer's own stages cut a text into, unless its model draws at random.
    pub fn for_pieces(spec: &Tokenizer) -> Option<Self> {
        let Codec::HuggingFace { pipeline } = &spec.codec else { return None };
        pipeline.get("model")?["dropout"].is_null().then(Self::new)
    }

    /// Only for a tokenizer that certainly starts afresh at each of `words`: one that splits with
    /// the byte-level stage's own pattern or with `PATTERN`, and perhaps splits off digits.
    pub fn of(spec: &Tokenizer) -> Option<Self> {
        let Codec::HuggingFace { pipeline } = &spec.codec else { return None };
        let pipeline = |stage: &str| pipeline.get(stage).unwrap_or(&Value::Null);
        let splitter = pipeline("pre_tokenizer");
        let stages =
            splitter["pretokenizers"].as_array().map_or(std::slice::from_ref(splitter), |all| all);
        let (last, others) = stages.split_last()?;
        let may_span = |token: &AddedToken| {
            token.lstrip || token.rstrip || token.single_word || token.content.contains(' ')
        };
        let has_pattern = |stage: &Value| {
            let pattern = stage["pattern"]["Regex"].as_str().filter(|_| stage["type"] == "Split");
            pattern.is_some_and(|own| own == PATTERN || own == PATTERN.replace("{1,3}", ""))
                && stage["behavior"] == "Isolated"
                && stage["invert"] == false
        };
        let is_wordwise = [Value::Null, json!({ "type": "NFC" })].contains(pipeline("normalizer"))
            && pipeline("model")["dropout"].is_null()
            && others.iter().all(|stage| stage["type"] == "Digits" || has_pattern(stage))
            && [&last["type"], &last["add_prefix_space"]] == [&json!("ByteLevel"), &json!(false)]
            && (last["use_regex"] != false || others.iter().any(has_pattern))
            && !spec.added_tokens.iter().any(may_span);
        is_wordwise.then(Self::new)
    }

    /// A word may come with its ids.
    pub fn encode<'a>(
        &self,
        words: impl Iterator<Item = (&'a str, Option<Vec<u32>>)>,
        encode: impl Fn(&str) -> Result<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let table = &self.0[rayon::current_thread_index().unwrap_or(0) % self.0.len()];
        let mut known = table.lock().unwrap_or_else(PoisonError::into_inner);
        let mut ids = Vec::new();
        for (word, given) in words {
            if let Some(own) = given.as_deref().or_else(|| known.get(word).map(|own| &**own)) {
                ids.extend(own);
                continue;
            }
            let own = encode(word)?;
            ids.extend(&own);
            if known.len() == MOST_WORDS {
                known.clear();
            }
            known.extend((word.len() <= LONGEST_WORD).then(|| (word.into(), own.into())));
        }
        Ok(ids)
    }
}

/// Cuts before each space that stands between a visible ASCII character and a letter.
pub(crate) fn words(mut text: &str) -> impl Iterator<Item = &str> {
    let is_cut = |bytes: &[u8]| {
        bytes[1] == b' ' && bytes[0].is_ascii_graphic() && bytes[2].is_ascii_alphabetic()
    };
    std::iter::from_fn(move || {
        let end =
            text.as_bytes().windows(3).position(is_cut).map_or(text.len(), |before| before + 1);
        let word;
        (word, text) = text.split_at(end);
        Some(word).filter(|word| !word.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use recipec_plan::random::Key;

    use super::*;
    use crate::TextCodec;

    #[test]
    fn remembered_words_give_the_ids_of_the_whole_text() {
        let file = include_str!("../../../tests/fixtures/tokenizers/byte-level/tokenizer.json");
        let mut file: Value = serde_json::from_str(file).unwrap();
        let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
        let digits = json!({ "type": "Digits", "individual_digits": true });
        let parts = [
            " ", " ", " ", "  ", "\n", "\t", "the", "a", "'s", "'", "12", ",", "é", "\u{a0}", "字",
            "s", "\r", "1234", "e\u{301}",
        ];
        let after = |first: Value, last: &Value| json!({ "type": "Sequence", "pretokenizers": [first, last] });
        let split = |pattern: &str| {
            let first = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
            after(
                first,
                &json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false }),
            )
        };
        let splitters =
            [after(digits, &bytes), bytes, split(PATTERN), split(&PATTERN.replace("{1,3}", ""))];
        for (splitter, is_normalized) in splitters.into_iter().zip([false, true, false, true]) {
            file["normalizer"] = json!(is_normalized.then(|| json!({ "type": "NFC" })));
            file["pre_tokenizer"] = splitter;
            let pipeline = serde_json::from_value(file.clone()).unwrap();
            let spec = Tokenizer::new(Codec::HuggingFace { pipeline }, 1 << 20);
            let codec = TextCodec::new(&spec).unwrap();
            assert!(WordCache::of(&spec).is_some());
            for case in 0..2000 {
                let part = |place| parts[Key::new(case).with(place).bits() as usize % parts.len()];
                let text = String::from_iter((0..case % 40).map(part));
                let whole = codec.encode_with_spans(&text).unwrap().into_iter().map(|(id, _)| id);
                assert_eq!(codec.encode(&text).unwrap(), Vec::from_iter(whole), "{text:?}");
            }
        }
    }
}
