//! Finds a tokenizer's files among the sources: in a folder, or bound one by one.

use std::collections::BTreeMap;

use recipec_sdk::{BoundSource, Code, Problem, Result};
use serde_json::{Map, Value};

use crate::bad_tokenizer;

pub const TOKENIZER: &str = "tokenizer.json";
pub const VOCAB: &str = "vocab.json";
pub const MERGES: &str = "merges.txt";
pub const MODEL: &str = ".model";
pub const CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// The source and the path inside it, by the file's usual name.
pub struct Files(BTreeMap<&'static str, (BoundSource, String)>);

impl Files {
    pub fn find(sources: &[BoundSource]) -> Result<Self> {
        let mut found = BTreeMap::new();
        let mut add = |role: &'static str, source: &BoundSource, path: &str| match found
            .insert(role, (source.clone(), path.to_owned()))
        {
            None => Ok(()),
            Some(_) => Err(Problem::error(Code::Conflict, format!("two files could be {role}"))
                .at("tokenizer")
                .hint("bind the files of one tokenizer only")),
        };
        for source in sources {
            if source.kind != "folder" {
                add(role(&source.name).unwrap_or(TOKENIZER), source, "")?;
                continue;
            }
            let names = recipec_sdk::entries(source, "")?;
            for name in names.iter().filter(|name| !name.starts_with('.')) {
                // A file with the usual name wins over `old-vocab.json` beside it.
                let is_chosen = |role: &&str| name == role || !names.iter().any(|n| n == role);
                let is_needed =
                    |role: &&str| *role != MODEL || !names.iter().any(|name| name == TOKENIZER);
                if let Some(role) = role(name).filter(is_chosen).filter(is_needed) {
                    add(role, source, name)?;
                }
            }
        }
        Ok(Self(found))
    }

    pub fn has(&self, role: &str) -> bool {
        self.0.contains_key(role)
    }

    pub fn bytes(&self, role: &str) -> Result<Option<Vec<u8>>> {
        self.0.get(role).map(|(source, path)| recipec_sdk::read(source, path)).transpose()
    }

    pub fn text(&self, role: &str) -> Result<Option<String>> {
        let Some(bytes) = self.bytes(role)? else { return Ok(None) };
        let text = decode(bytes).ok_or_else(|| {
            bad_tokenizer(role, "the file is not Unicode text")
                .hint("bind a tokenizer.json, or end a SentencePiece model's name in .model")
        })?;
        Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
    }

    /// The JSON object in a file; an empty one if there is no such file.
    pub fn object(&self, role: &str) -> Result<Map<String, Value>> {
        let Some(text) = self.text(role)? else { return Ok(Map::new()) };
        serde_json::from_str(&text)
            .map_err(|error| bad_tokenizer(role, format!("not a JSON object: {error}")).into())
    }
}

/// Megatron's copies are called `gpt2-vocab.json` and `gpt2-merges.txt`, and OpenAI's
/// `encoder.json` and `vocab.bpe`.
fn role(name: &str) -> Option<&'static str> {
    let name = &*name.to_lowercase();
    match name {
        "encoder.json" => Some(VOCAB),
        "vocab.bpe" => Some(MERGES),
        _ => [
            TOKENIZER,
            VOCAB,
            MERGES,
            MODEL,
            CONFIG,
            SPECIAL_TOKENS,
            ADDED_TOKENS,
            TEMPLATE,
            PROCESSOR_TEMPLATE,
        ]
        .into_iter()
        .find(|role| name.ends_with(role)),
    }
}

fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).map(|c| c.ok()).collect()
}
