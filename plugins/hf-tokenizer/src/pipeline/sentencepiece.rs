//! A SentencePiece model, unigram or BPE, as the stages that give the same ids.

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message;
use recipec_sdk::schema::AddedToken;
use serde_json::{Map, Value, json};

use super::Pipeline;
use super::protobuf::{Model, Piece};

const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

pub fn replace(pattern: &str, content: &str) -> Value {
    json!({ "type": "Replace", "pattern": { "Regex": pattern }, "content": content })
}

/// Turns `▁` back into spaces, and drops the one that was put first.
pub fn decoder(has_bytes: bool, strips_space: bool) -> Value {
    let stages = [
        Some(json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " })),
        has_bytes.then(|| json!({ "type": "ByteFallback" })),
        Some(json!({ "type": "Fuse" })),
        strips_space.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 })),
    ];
    json!({ "type": "Sequence", "decoders": Vec::from_iter(stages.into_iter().flatten()) })
}

pub fn read(bytes: &[u8]) -> Result<Pipeline, &'static str> {
    let file = Model::decode(bytes).map_err(|_| "it is cut short, or is another kind of file")?;
    let pieces = file.pieces;
    let trainer = file.trainer.unwrap_or_default();
    let unknown =
        pieces.iter().position(|piece| piece.kind == UNKNOWN).ok_or("it has no pieces")?;
    let spec = file.normalizer.ok_or("it is cut short")?;
    if trainer.treat_whitespace_as_suffix
        || !spec.escape_whitespaces
        || file.denormalizer.is_some_and(|spec| !spec.precompiled_charsmap.is_empty())
    {
        return Err(
            "white space as a suffix, unescaped white space and denormalisation are not implemented",
        );
    }
    let has_bytes = trainer.byte_fallback;
    let adds_space = spec.add_dummy_prefix;
    let trims = spec.remove_extra_whitespaces;
    let (pre_tokenizer, mut model) = match trainer.model_type {
        1 => (Value::Null, unigram(&pieces, unknown)),
        2 => bpe(&pieces, unknown),
        _ => return Err("it is a model of words or of characters"),
    };
    model["byte_fallback"] = has_bytes.into();

    let charsmap = Some(spec.precompiled_charsmap).filter(|map| !map.is_empty());
    let stages = [
        charsmap.map(|map| json!({ "type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(map) })),
        trims.then(|| replace(r"\A +", "")),
        trims.then(|| replace(" {2,}", " ")),
        adds_space.then(|| json!({ "type": "Prepend", "prepend": "▁" })),
        Some(replace(" ", "▁")),
        trims.then(|| replace(r"▁+\z", "")),
    ];
    let normalizer =
        json!({ "type": "Sequence", "normalizers": Vec::from_iter(stages.into_iter().flatten()) });
    let mut pipeline = Pipeline::new([
        normalizer,
        pre_tokenizer,
        model,
        Value::Null,
        decoder(has_bytes, adds_space || trims),
    ]);

    let is_special = |piece: &Piece| [UNKNOWN, CONTROL].contains(&piece.kind);
    pipeline.added = (0..)
        .zip(&pieces)
        .filter(|(_, piece)| is_special(piece))
        .map(|(id, piece)| AddedToken::special(id, &piece.text))
        .collect();
    let id_of = |name: &str, usual: &str| {
        let name = if name.is_empty() { usual } else { name };
        pipeline.added.iter().find(|token| token.content == name).map(|token| token.id)
    };
    pipeline.special.bos = id_of(&trainer.bos_piece, "<s>");
    pipeline.special.eos = id_of(&trainer.eos_piece, "</s>");
    pipeline.special.pad = id_of(&trainer.pad_piece, "<pad>");
    pipeline.special.unk = Some(unknown as u32);
    Ok(pipeline)
}

/// Scores are such that a user's symbol always wins, and a byte's or unused piece's name never does.
fn unigram(pieces: &[Piece], unknown: usize) -> Value {
    let lowest = pieces
        .iter()
        .filter(|piece| piece.kind == NORMAL)
        .map(|piece| piece.score)
        .fold(0.0, f32::min);
    let score = |piece: &Piece| match piece.kind {
        NORMAL => piece.score,
        USER_DEFINED => 0.1 * (piece.text.len() as f32 - 1.0),
        _ => lowest,
    };
    let vocab: Vec<_> =
        pieces.iter().map(|piece| json!([piece.text, f64::from(score(piece))])).collect();
    json!({ "type": "Unigram", "unk_id": unknown, "vocab": vocab })
}

/// Any two pieces that spell a third are merged, those of the highest score first.
fn bpe(pieces: &[Piece], unknown: usize) -> (Value, Value) {
    let normal: BTreeSet<_> =
        pieces.iter().filter(|piece| piece.kind == NORMAL).map(|piece| &*piece.text).collect();
    let mut merged: Vec<_> = pieces.iter().filter(|piece| piece.kind == NORMAL).collect();
    merged.sort_by(|a, b| b.score.total_cmp(&a.score));
    let halves = merged
        .iter()
        .flat_map(|piece| piece.text.char_indices().rev().map(|(at, _)| piece.text.split_at(at)));
    let merges: Vec<_> =
        halves.filter(|(left, right)| normal.contains(left) && normal.contains(right)).collect();
    let vocab: Map<_, _> =
        pieces.iter().enumerate().map(|(id, piece)| (piece.text.to_owned(), id.into())).collect();

    // A user's symbol is cut out first, and then looked up whole.
    let mut symbols: Vec<_> = pieces
        .iter()
        .filter(|piece| piece.kind == USER_DEFINED)
        .map(|piece| &*piece.text)
        .collect();
    symbols.sort_by_key(|symbol| std::cmp::Reverse(symbol.len()));
    let escaped = |symbol: &&str| {
        symbol.chars().map(|c| format!("\\x{{{:x}}}", u32::from(c))).collect::<String>()
    };
    let pattern = Vec::from_iter(symbols.iter().map(escaped)).join("|");
    let split = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let model = json!({ "type": "BPE", "unk_token": pieces[unknown].text, "fuse_unk": true, "ignore_merges": !symbols.is_empty(), "vocab": vocab, "merges": merges });
    (if symbols.is_empty() { Value::Null } else { split }, model)
}
