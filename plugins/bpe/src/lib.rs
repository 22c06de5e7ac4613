//! The `bpe` plugin: trains a tokenizer on the lines of its sources. Rare characters are spelt as
//! bytes, so no text is ever unknown.

mod merges;

use std::collections::BTreeMap;

use recipec_sdk::schema::{AddedToken, Codec, Tokenizer};
use recipec_sdk::{Code, Description, PluginContext, Problem, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

const SPECIAL: [&str; 3] = ["<pad>", "<s>", "</s>"];
/// From the start of each source. More text hardly changes the commonest pieces.
const BYTES_READ: usize = 32 << 20;

recipec_sdk::plugin! {
    name: "bpe",
    summary: "Trains a BPE tokenizer on lines of text",
    describe: describe,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The most ids. Small texts give fewer.
    vocab_size: usize,
    /// Text besides that of the sources.
    #[serde(default)]
    text: String,
}

/// Splits as the pre-tokenizer below does: before each space, and around punctuation.
fn count_words(line: &str, counts: &mut BTreeMap<String, u32>) {
    for word in line.split_whitespace().map(|word| format!("▁{word}")) {
        for piece in word
            .split(|c: char| c.is_ascii_punctuation())
            .filter(|piece| !piece.is_empty())
            .chain(word.matches(|c: char| c.is_ascii_punctuation()))
        {
            match counts.get_mut(piece) {
                Some(count) => *count += 1,
                None => _ = counts.insert(piece.to_owned(), 1),
            }
        }
    }
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let Options { vocab_size, text } = context.options()?;
    let mut counts = BTreeMap::new();
    count_words(&text, &mut counts);
    for source in context.sources() {
        if source.kind != "file" {
            let problem = Problem::error(
                Code::MissingInput,
                format!("a tokenizer cannot be trained on a {} source", source.kind),
            );
            return Err(problem
                .at(&source.input)
                .hint("bind text files, or the tokenizer that binarised them")
                .into());
        }
        let mut lines = recipec_sdk::records::<String>(source, "", "lines")?;
        let mut bytes = 0;
        while bytes < BYTES_READ
            && let Some(line) = lines.next().transpose()?
        {
            count_words(&line, &mut counts);
            bytes += line.len() + 1;
        }
    }

    let mut pieces: Vec<_> = SPECIAL
        .map(str::to_owned)
        .into_iter()
        .chain((0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")))
        .collect();
    let (learned, merges) = merges::learn(&counts, vocab_size.saturating_sub(pieces.len()));
    pieces.extend(learned);
    let vocab: Map<_, _> =
        pieces.iter().enumerate().map(|(id, piece)| (piece.clone(), id.into())).collect();
    let mut tokenizer =
        Tokenizer::new(Codec::HuggingFace { pipeline: pipeline(vocab, merges) }, pieces.len());
    tokenizer.added_tokens =
        (0..).zip(SPECIAL).map(|(id, content)| AddedToken::special(id, content)).collect();
    tokenizer.special.pad = Some(0);
    tokenizer.special.bos = Some(1);
    tokenizer.special.eos = Some(2);
    Ok(tokenizer.into())
}

fn pipeline(vocab: Map<String, Value>, merges: Vec<[String; 2]>) -> Map<String, Value> {
    let words = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true });
    let marks = json!({ "type": "Split", "pattern": { "Regex": r"[!-/:-@\[-`{-~]" }, "behavior": "Isolated", "invert": false });
    let text = |id| json!({ "Sequence": { "id": id, "type_id": 0 } });
    let end = json!({ "SpecialToken": { "id": "</s>", "type_id": 0 } });
    let stages = [
        ("pre_tokenizer", json!({ "type": "Sequence", "pretokenizers": [words, marks] })),
        (
            "model",
            json!({ "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": merges }),
        ),
        (
            "post_processor",
            json!({
                "type": "TemplateProcessing",
                "single": [text("A"), end],
                "pair": [text("A"), end, text("B"), end],
                "special_tokens": { "</s>": { "id": "</s>", "ids": [2], "tokens": ["</s>"] } },
            }),
        ),
        (
            "decoder",
            json!({ "type": "Sequence", "decoders": [
            { "type": "ByteFallback" },
            { "type": "Fuse" },
            { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] }),
        ),
    ];
    stages.into_iter().map(|(name, stage)| (name.to_owned(), stage)).collect()
}
