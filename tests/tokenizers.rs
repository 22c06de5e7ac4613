//! Tokenizers, from their files through the plugin and the plan, against Hugging Face's ids.
//! `scripts/fixtures/tokenizers_oracle.py` makes the fixtures.

use recipec_data::{Detokenizer, HeldOut};
use serde_json::json;

use crate::support::{Scratch, prose, tokens_of};

const FOLDERS: [&str; 3] = ["byte-level", "vocab-merges", "metaspace"];

#[test]
fn ids_and_special_tokens_match_hugging_face() {
    let scratch = Scratch::new();
    let all = scratch.json("fixtures/tokenizers/expected.json");
    for folder in FOLDERS {
        let prepared =
            scratch.prepare(&format!("gpt --input tokenizer=fixtures/tokenizers/{folder}"));
        let (codec, expected) = (prepared.dataset.codec(), &all[folder]);
        let (size, special) = (codec.spec().vocab_size, codec.spec().special);
        let facts = ["vocab_size", "bos", "eos", "pad"].map(|key| &expected[key]);
        assert_eq!(json!([size, special.bos, special.eos, special.pad]), json!(facts), "{folder}");
        assert_eq!(codec.leading_id().is_some(), folder == "metaspace");
        for case in expected["cases"].as_array().unwrap() {
            let ids = codec.encode(case["text"].as_str().unwrap()).unwrap();
            assert_eq!(json!(ids), case["ids"], "{folder}: {}", case["text"]);

            let mut stream = Detokenizer::after(codec, &[]);
            let streamed: String = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
            assert_eq!(
                streamed + &stream.pending().unwrap(),
                codec.decode(&ids).unwrap(),
                "{folder}"
            );
        }
    }
}

#[test]
fn a_long_text_cut_into_pieces_has_the_ids_of_the_whole() {
    let scratch = Scratch::new();
    let text = prose(6000).replace("7.\n", "7.\n\n  ").replace("3.\n", "3 <note>\n")
        + &"没有空格的句子。".repeat(8000);
    scratch.write("long.txt", &text);
    for folder in FOLDERS {
        let prepared = scratch.prepare(&format!(
            "gpt --input validation=long.txt --input tokenizer=fixtures/tokenizers/{folder}"
        ));
        let codec = prepared.dataset.codec();
        let whole = codec
            .leading_id()
            .into_iter()
            .chain(codec.encode(&text).unwrap())
            .chain(codec.spec().special.eos);
        assert!(tokens_of(&prepared, HeldOut::Validation).into_iter().eq(whole), "{folder}");
    }
}

#[test]
fn a_vocabulary_and_merges_may_be_bound_one_by_one() {
    let scratch = Scratch::new();
    scratch.write("gpt2-vocab.json", scratch.read("fixtures/tokenizers/vocab-merges/vocab.json"));
    let merges =
        String::from_utf8(scratch.read("fixtures/tokenizers/vocab-merges/merges.txt")).unwrap();
    scratch.write("gpt2-merges.txt", format!("\u{feff}{}\r\n", merges.replace('\n', "\r\n")));
    scratch.fails("build gpt --input tokenizer=gpt2-vocab.json", &["no merges.txt"]);
    scratch.write("cut-merges.txt", merges.lines().take(20).collect::<Vec<_>>().join("\n"));
    scratch.fails(
        "build gpt --input tokenizer=gpt2-vocab.json --input tokenizer=cut-merges.txt",
        &["can never be made"],
    );
    let pair =
        scratch.prepare("gpt --input tokenizer=gpt2-vocab.json --input tokenizer=gpt2-merges.txt");
    let folder = scratch.prepare("gpt --input tokenizer=fixtures/tokenizers/byte-level");
    let [pair, folder] = [&pair, &folder].map(|prepared| prepared.dataset.codec());
    assert_eq!(pair.encode(&prose(9)).unwrap(), folder.encode(&prose(9)).unwrap());
    assert_eq!(pair.spec().special.eos, folder.spec().special.eos);
}
