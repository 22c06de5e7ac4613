//! The tokenizer and the templates, such that transformers gives the ids that were trained on.

use crate::tokenizer_json::tokenizer_json;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use recipec_plan::schema::{Codec, SourceSettings, Tokenizer};
use recipec_plan::{Plan, Result, json};
use serde_json::{Map, Value, json};

use super::source::{FURTHER_TEMPLATES, is_serving_setting};
use crate::tokenizer_files::tokenizer_config;
use crate::{Chat, TextCodec, tokenizer_files};

fn content_of(spec: &Tokenizer, id: u32) -> Option<&str> {
    spec.added_tokens.iter().find(|token| token.id == id).map(|token| &*token.content)
}

/// The token that ends an answer, if the tokenizer's own end token is another.
pub fn turn_end(plan: &Plan, codec: &TextCodec, chat: Option<&Chat>) -> Result<Option<u32>> {
    let ends_with_text =
        plan.data.reader.conversations().is_some_and(|it| it.end_of_turn.is_some());
    let ids =
        chat.filter(|_| !ends_with_text).map_or(Ok(Vec::new()), |chat| chat.end_ids(codec))?;
    Ok(ids.first().copied().filter(|&id| Some(id) != codec.spec().special.eos))
}

/// The files, by name.
pub fn serving_files(
    plan: &Plan,
    codec: &TextCodec,
    chat: Option<&Chat>,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let spec = codec.spec();
    if let Codec::Table(_) = spec.codec {
        return Ok(tokenizer_files(codec)
            .into_iter()
            .map(|(name, text)| (name.into(), text.into()))
            .collect());
    }
    let source = plan.source_settings.clone().unwrap_or_default();
    let frame = match plan.data.reader.pairs() {
        Some(pairs) => [pairs.source_start, spec.special.eos],
        None => [codec.leading_id(), None],
    };
    let mut pipeline = tokenizer_json(spec);
    if codec.frame()? != Vec::from_iter(frame.into_iter().flatten()) {
        pipeline["post_processor"] = post_processor(spec, frame);
    }

    let mut config = kept_settings(&source, spec);
    config.extend(tokenizer_config(codec));
    let added = spec.added_tokens.iter().map(|token| {
        let mut entry = json!(token);
        entry.as_object_mut().and_then(|fields| fields.shift_remove("id"));
        (token.id.to_string(), entry)
    });
    config.insert("added_tokens_decoder".into(), added.collect());
    config.insert("add_bos_token".into(), frame[0].is_some().into());
    config.insert("add_eos_token".into(), frame[1].is_some().into());
    // Servers stop at the tokenizer's end token, and an adapter has no other way to name one.
    let new_end = turn_end(plan, codec, chat)?.and_then(|id| content_of(spec, id));
    let old_end = new_end.and_then(|token| config.insert("eos_token".into(), token.into()));

    let mut files = BTreeMap::from([
        ("tokenizer.json".to_owned(), pipeline.to_string().into_bytes()),
        ("tokenizer_config.json".to_owned(), json::pretty(&config.into()).into_bytes()),
    ]);
    let preamble = chat.map_or(Ok(String::new()), |chat| chat.export_preamble(codec))?;
    let own = chat.map(Chat::source).or(spec.chat_template.as_deref());
    let is_plain = |name: &str| name.chars().all(|it| it.is_alphanumeric() || "_-".contains(it));
    let further = source.templates.iter().filter(|(name, _)| is_plain(name));
    let further =
        further.map(|(name, text)| (format!("{FURTHER_TEMPLATES}/{name}.jinja"), &**text));
    for (name, text) in
        own.map(|text| ("chat_template.jinja".to_owned(), text)).into_iter().chain(further)
    {
        let renaming = old_end.iter().filter(|_| text.contains("eos_token"));
        let renaming =
            String::from_iter(renaming.map(|token| format!("{{%- set eos_token = {token} %}}\n")));
        files.insert(name, [&*preamble, &renaming, text].concat().into_bytes());
    }
    let name = if plan.model.encoder.is_some() { "spiece.model" } else { "tokenizer.model" };
    let pieces = source.sentencepiece.and_then(|text| BASE64_STANDARD.decode(text).ok());
    files.extend(pieces.map(|bytes| (name.to_owned(), bytes)));
    Ok(files)
}

/// Without tokens that the tokenizer lacks: transformers would give them ids beyond the model's.
fn kept_settings(source: &SourceSettings, spec: &Tokenizer) -> Map<String, Value> {
    let is_known = |token: &Value| {
        token.as_str().or(token["content"].as_str()).is_some_and(|it| spec.added_id(it).is_some())
    };
    let kept = |(key, value): (&String, &Value)| {
        let (key, is_kept) = match value {
            // transformers 5 reads both names, and 4 takes a list only under this one.
            Value::Array(tokens) => ("additional_special_tokens", tokens.iter().all(is_known)),
            Value::Object(tokens) if key.ends_with("_tokens") => {
                (&**key, tokens.values().all(is_known))
            }
            _ if key.ends_with("_token") => (&**key, is_known(value)),
            // No limit is written as a number that is too large for an integer.
            _ => (&**key, !value.is_f64() && !value.is_null()),
        };
        let value = value.get("content").filter(|_| key.ends_with("_token")).unwrap_or(value);
        is_kept.then(|| (key.to_owned(), value.clone()))
    };
    source.tokenizer.iter().filter(|(key, _)| is_serving_setting(key)).filter_map(kept).collect()
}

/// Puts one token before each text, and one after it.
fn post_processor(spec: &Tokenizer, frame: [Option<u32>; 2]) -> Value {
    let [start, end] = frame.map(|id| id.and_then(|id| Some((content_of(spec, id)?, id))));
    let special =
        |(token, _): (&str, u32)| json!({ "SpecialToken": { "id": token, "type_id": 0 } });
    let framed = |name: &str| {
        let text = json!({ "Sequence": { "id": name, "type_id": 0 } });
        Vec::from_iter([start.map(special), Some(text), end.map(special)].into_iter().flatten())
    };
    let entry = |(token, id): (&str, u32)| {
        (token.to_owned(), json!({ "id": token, "ids": [id], "tokens": [token] }))
    };
    let pair = [framed("A"), framed("B")].concat();
    let tokens = Map::from_iter(start.into_iter().chain(end).map(entry));
    json!({ "type": "TemplateProcessing", "single": framed("A"), "pair": pair, "special_tokens": tokens })
}
