//! Gathers the added and special tokens, which transformers spreads over four files.

use std::collections::BTreeMap;

use recipec_sdk::Result;
use recipec_sdk::schema::{AddedToken, SpecialTokens};
use serde_json::Value;

use crate::bad_tokenizer;
use crate::files::{ADDED_TOKENS, CONFIG, Files, SPECIAL_TOKENS};
use crate::pipeline::Pipeline;

/// Taken as the end token when no file names one.
const USUAL_END_TOKENS: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"];

pub struct Tokens {
    pub added: Vec<AddedToken>,
    pub special: SpecialTokens,
    pub add_bos: bool,
    pub vocab_size: usize,
}

pub fn resolve(files: &Files, pipeline: &Pipeline) -> Result<Tokens> {
    let mut config = files.object(CONFIG)?;
    let mut table = Table { pipeline, added: BTreeMap::new() };
    for (content, id) in files.object(ADDED_TOKENS)? {
        let id = id.as_u64().and_then(|id| id.try_into().ok());
        let id = id.ok_or_else(|| bad_tokenizer(ADDED_TOKENS, format!("`{content}` has no id")))?;
        table.added.insert(id, added_token(id, &content, &Value::Null, false));
    }
    table.added.extend(pipeline.added.iter().map(|token| (token.id, token.clone())));
    // As in transformers, a config with this table is newer than special_tokens_map.json.
    match config.get("added_tokens_decoder").and_then(Value::as_object) {
        Some(entries) => {
            for (id, entry) in entries {
                let (id, content) = id.parse().ok().zip(content(entry)).ok_or_else(|| {
                    bad_tokenizer(CONFIG, format!("`added_tokens_decoder.{id}` is not a token"))
                })?;
                table.added.insert(id, added_token(id, content, entry, entry["special"] == true));
            }
            let older = files.object(SPECIAL_TOKENS)?;
            older.into_iter().for_each(|(key, entry)| _ = config.entry(key).or_insert(entry));
        }
        None => config.extend(files.object(SPECIAL_TOKENS)?),
    }

    let config = Value::Object(config);
    let mut special = SpecialTokens::default();
    special.bos = table.special(&config["bos_token"]).or(pipeline.special.bos);
    special.eos = table.special(&config["eos_token"]).or(pipeline.special.eos);
    special.unk = table.special(&config["unk_token"]).or(pipeline.special.unk);
    let separator = table.special(&config["sep_token"]);
    special.pad = table.special(&config["pad_token"]).or(pipeline.special.pad);
    let extras = ["additional_special_tokens", "extra_special_tokens"].map(|key| &config[key]);
    let extras = extras.into_iter().filter_map(Value::as_array).flatten();
    for entry in [&config["cls_token"], &config["mask_token"]].into_iter().chain(extras) {
        table.special(entry);
    }
    if special.eos.or(separator).is_none() {
        let usual = USUAL_END_TOKENS.into_iter().find(|content| table.id_of(content).is_some());
        special.eos = table.special(&usual.into());
    }
    special.eos = special.eos.or(separator);

    let leading = pipeline.leading_token().and_then(|content| table.id_of(content));
    special.bos = leading.or(special.bos);
    let add_bos = leading.is_some() || (config["add_bos_token"] == true && special.bos.is_some());
    let vocab_size = table.next_id() as usize;
    Ok(Tokens { added: table.added.into_values().collect(), special, add_bos, vocab_size })
}

struct Table<'a> {
    pipeline: &'a Pipeline,
    added: BTreeMap<u32, AddedToken>,
}

impl Table<'_> {
    fn id_of(&self, content: &str) -> Option<u32> {
        let added = self.added.values().find(|token| token.content == content);
        added.map(|token| token.id).or_else(|| self.pipeline.id_of(content))
    }

    fn next_id(&self) -> u32 {
        let after_added = self.added.last_key_value().map_or(0, |(id, _)| id.saturating_add(1));
        after_added.max(self.pipeline.size())
    }

    /// Marks a config entry's token as special, adding it to the vocabulary if it is new.
    fn special(&mut self, entry: &Value) -> Option<u32> {
        let content = content(entry)?;
        let id = self.id_of(content).unwrap_or_else(|| self.next_id());
        let token = self.added.entry(id).or_insert_with(|| added_token(id, content, entry, true));
        token.special = true;
        Some(id)
    }
}

/// A token is written as a string, or as an object with its flags.
fn content(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str()).filter(|content| !content.is_empty())
}

fn added_token(id: u32, content: &str, flags: &Value, special: bool) -> AddedToken {
    let mut token = AddedToken::special(id, content);
    token.special = special;
    token.single_word = flags["single_word"] == true;
    token.lstrip = flags["lstrip"] == true;
    token.rstrip = flags["rstrip"] == true;
    token.normalized = flags["normalized"].as_bool().unwrap_or(!special);
    token
}
