//! A tokenizer plugin for DNA, with one id for each run of `k` bases.
//!
//! ```sh
//! recipec new kmers --lang rust --plugin
//! cp kmers.rs kmers/src/lib.rs && kmers/build.sh
//! recipec run gpt --input data=genome.txt --plugin bytes=kmers/kmers.wasm
//! ```
//!
//! A k-mer's id is its value in base 4, with the digits A, C, G and T. Then come the single bases,
//! for those left over at the end or before an unknown letter, and the two special tokens.

use recipec_sdk::schema::{AddedToken, Codec, Tokenizer};
use recipec_sdk::{Code, Description, PluginContext, Problem, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

const BASES: [&str; 4] = ["A", "C", "G", "T"];
const UNKNOWN: &str = "<unk>";
const END: &str = "<|endoftext|>";
/// The vocabulary, which is part of the plan, grows fourfold with each base.
const LONGEST: usize = 8;

recipec_sdk::plugin! {
    name: "kmers",
    summary: "A tokenizer for DNA, with one id for each run of k bases",
    describe: describe,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    k: Option<usize>,
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let k = context.options::<Options>()?.k.unwrap_or(3);
    if !(1..=LONGEST).contains(&k) {
        let problem = Problem::error(Code::InvalidValue, format!("{k} is out of range"));
        return Err(problem.at("k").hint(format!("use a number from 1 to {LONGEST}")).into());
    }
    let mut tokens = kmers(k);
    if k > 1 {
        tokens.extend(kmers(1));
    }
    let unknown = tokens.len() as u32;
    let end = tokens.len() as u32 + 1;
    tokens.extend([UNKNOWN, END].map(str::to_owned));

    let codec = Codec::HuggingFace { pipeline: pipeline(k, &tokens) };
    let mut tokenizer = Tokenizer::new(codec, tokens.len());
    tokenizer.added_tokens =
        vec![AddedToken::special(unknown, UNKNOWN), AddedToken::special(end, END)];
    tokenizer.special.unk = Some(unknown);
    tokenizer.special.eos = Some(end);
    Ok(tokenizer.into())
}

fn kmers(k: usize) -> Vec<String> {
    (0..k).fold(vec![String::new()], |shorter, _| {
        shorter.iter().flat_map(|start| BASES.map(|base| format!("{start}{base}"))).collect()
    })
}

/// The stages of a `tokenizer.json`, which the host runs natively.
fn pipeline(k: usize, tokens: &[String]) -> Map<String, Value> {
    let replace = |pattern: &str, content: &str| {
        json!({
            "type": "Replace",
            "pattern": { "Regex": pattern },
            "content": content,
        })
    };
    // Sequences are wrapped into lines, and have their repeats in lower case.
    let mut normalizers = vec![replace(r"\s+", "")];
    normalizers.extend(BASES.map(|base| replace(&base.to_lowercase(), base)));
    let split = json!({
        "type": "Split",
        "pattern": { "Regex": format!("[ACGT]{{{k}}}|.") },
        "behavior": "Isolated",
        "invert": false,
    });
    let vocab: Map<_, _> = tokens.iter().cloned().zip((0..).map(|id: u32| id.into())).collect();
    Map::from_iter([
        ("normalizer".into(), json!({ "type": "Sequence", "normalizers": normalizers })),
        ("pre_tokenizer".into(), split),
        ("model".into(), json!({ "type": "WordLevel", "vocab": vocab, "unk_token": UNKNOWN })),
        ("decoder".into(), json!({ "type": "Fuse" })),
    ])
}
