//! A YouTokenToMe model as the stages that give the same ids.

use std::collections::BTreeMap;

use recipec_sdk::schema::AddedToken;
use serde_json::{Map, Value, json};

use super::Pipeline;
use super::sentencepiece::{decoder, replace};

const DAMAGED: &str = "it is cut short, or its numbers contradict each other";

/// The file holds two counts, a code point and an id for each character, three ids for each rule,
/// and the ids of the special tokens, which are -1 if there is none.
pub fn read(bytes: &[u8]) -> Result<Pipeline, &'static str> {
    let numbers = String::from_utf8_lossy(bytes)
        .split_ascii_whitespace()
        .map(str::parse)
        .collect::<Result<Vec<i32>, _>>()
        .map_err(|_| DAMAGED)?;
    let [characters @ 1..=0x11_0000, rules @ 0..=0x100_0000, ref body @ .., unk, pad, bos, eos] =
        numbers[..]
    else {
        return Err(DAMAGED);
    };
    let (characters, rule_ids) = body
        .split_at_checked(2 * characters as usize)
        .filter(|(_, rest)| rest.len() == 3 * rules as usize)
        .ok_or(DAMAGED)?;

    let mut pieces = BTreeMap::new();
    for &[point, id] in characters.as_chunks().0 {
        pieces.insert(id, char::from_u32(point as u32).ok_or(DAMAGED)?.to_string());
    }
    let mut merges = Vec::new();
    for [left, right, merged] in rule_ids.as_chunks().0 {
        let (left, right) =
            pieces.get(left).cloned().zip(pieces.get(right).cloned()).ok_or(DAMAGED)?;
        pieces.insert(*merged, format!("{left}{right}"));
        merges.push([left, right]);
    }
    let special = [(unk, "<UNK>"), (pad, "<PAD>"), (bos, "<BOS>"), (eos, "<EOS>")]
        .map(|(id, name)| Some(AddedToken::special(id.try_into().ok()?, name)));
    pieces.extend(special.iter().flatten().map(|token| (token.id as i32, token.content.clone())));
    let vocab: Map<_, _> = pieces.iter().map(|(&id, piece)| (piece.clone(), id.into())).collect();
    if vocab.len() != pieces.len() || unk < 0 || !pieces.keys().copied().eq(0..pieces.len() as i32)
    {
        return Err(DAMAGED);
    }

    let spaces = [replace(r"[ \t\n\x0b\x0c\r▁]+", " "), replace(r"\A | \z", "")];
    let words = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true });
    let model = json!({ "type": "BPE", "unk_token": "<UNK>", "fuse_unk": true, "vocab": vocab, "merges": merges });
    let mut pipeline = Pipeline::new([
        json!({ "type": "Sequence", "normalizers": spaces }),
        words,
        model,
        Value::Null,
        decoder(false, true),
    ]);
    let ids = special.each_ref().map(|token| token.as_ref().map(|token| token.id));
    [pipeline.special.unk, pipeline.special.pad, pipeline.special.bos, pipeline.special.eos] = ids;
    pipeline.added = special.into_iter().flatten().collect();
    Ok(pipeline)
}
