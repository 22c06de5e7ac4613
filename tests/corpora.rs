//! Reading corpora: formats, splits, order and the cache.

use std::io::Write;

use recipec_data::{HeldOut, Prepared};
use serde_json::json;

use crate::support::{SMALL, Scratch, prose, tokens_of};

const END: u32 = 256;

fn read(scratch: &Scratch, source: &str) -> Vec<u32> {
    tokens_of(&scratch.prepare(&format!("gpt --input validation={source}")), HeldOut::Validation)
}

fn ids(documents: &[&str]) -> Vec<u32> {
    documents.iter().flat_map(|text| text.bytes().map(u32::from).chain([END])).collect()
}

/// Writes a Megatron pair with one sequence for each document.
pub fn megatron(scratch: &Scratch, prefix: &str, dtype: u8, width: usize, documents: &[Vec<i64>]) {
    let count = documents.len() as u64;
    let mut idx = [
        &b"MMIDIDX\0\0"[..],
        &1_u64.to_le_bytes(),
        &[dtype],
        &count.to_le_bytes(),
        &(count + 1).to_le_bytes(),
    ]
    .concat();
    idx.extend(documents.iter().flat_map(|document| (document.len() as i32).to_le_bytes()));
    let mut bin = Vec::new();
    for document in documents {
        idx.extend((bin.len() as u64).to_le_bytes());
        document.iter().for_each(|id| bin.extend(&id.to_le_bytes()[..width]));
    }
    idx.extend((0..=count).flat_map(u64::to_le_bytes));
    scratch.write(&format!("{prefix}.idx"), idx);
    scratch.write(&format!("{prefix}.bin"), bin);
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let scratch = Scratch::new();
    let text = prose(3000);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    scratch.write("with space é.txt", &windows);
    scratch
        .write("utf16.txt", windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    scratch.write("zipped.txt.gz", gzip.finish().unwrap());
    scratch.write("latin.txt", text.chars().map(|c| c as u8).collect::<Vec<_>>());
    for source in
        ["with␣space␣é.txt", "utf16.txt", "zipped.txt.gz", "latin.txt --set data.encoding=latin1"]
    {
        assert!(read(&scratch, source) == ids(&[&text]), "{source}");
    }
    scratch.fails(
        "build gpt --input data=latin.txt",
        &["error[bad-encoding]", "latin.txt:1", "data.encoding"],
    );
    scratch.write("latin.txt", b"caf\xe9 noir");
    scratch.fails(
        "build gpt --input data=latin.txt --set data.encoding=shift_jis",
        &["error[bad-encoding]", "latin.txt:1"],
    );
}

#[test]
fn records_read_the_same_as_lines_or_as_an_array() {
    let scratch = Scratch::new();
    let records = json!([{ "text": "one \"}] é", "tags": [{}] }, { "text": "" }, { "text": 2 }, { "text": "a\nb\\" }]);
    let lines: Vec<_> = records.as_array().unwrap().iter().map(ToString::to_string).collect();
    scratch.write("lines.jsonl", lines.join("\n"));
    scratch.write("lines.json", format!("\u{feff}{}\r\n\r\n", lines.join("\r\n\r\n")));
    scratch.write("unnamed", lines.join("\n"));
    scratch.write("array.jsonl", format!("{records:#}"));
    scratch.write("array.json", records.to_string());
    scratch.write("other.jsonl", lines.join("\n").replace("\"text\"", "\"body\""));
    for source in [
        "lines.jsonl",
        "lines.json",
        "unnamed",
        "array.jsonl",
        "array.json",
        "other.jsonl --set data.fields.text=body",
    ] {
        assert_eq!(read(&scratch, source), ids(&["one \"}] é", "2", "a\nb\\"]), "{source}");
    }
}

#[test]
fn bad_records_are_placed_and_can_be_skipped() {
    let scratch = Scratch::new();
    scratch.write(
        "bad.jsonl",
        "{\"text\": \"a\"}\n{\"text\": \"cut\n{\"body\": 1}\n{\"text\": [\n{\"text\": \"b\"}\n",
    );
    let expected = [
        "not valid JSON",
        "(2 records)",
        "bad.jsonl:2",
        "bad.jsonl:4",
        "no field `text`",
        "bad.jsonl:3",
    ];
    scratch.fails("build gpt --input data=bad.jsonl", &expected);
    assert_eq!(read(&scratch, "bad.jsonl --set data.on_bad_sample=skip"), ids(&["a", "b"]));
    assert!(scratch.ok("check plan.json").stderr.contains("(2 records left out)"));

    scratch.write(
        "first.jsonl",
        "{\"text\": \"open\"\n{\"text\": \"a NaN\", \"score\": [NaN, -Infinity]}\n",
    );
    assert_eq!(read(&scratch, "first.jsonl --set data.on_bad_sample=skip"), ids(&["a NaN"]));
}

#[test]
fn a_folder_is_read_as_its_texts_and_then_its_records() {
    let scratch = Scratch::new();
    for (name, text) in [
        ("b/c.txt", "third"),
        ("a.md", "first"),
        ("a2.jsonl", "{\"text\": \"second\"}"),
        (".x.txt", "no"),
    ] {
        scratch.write(&format!("texts/{name}"), text);
    }
    scratch.write("texts/cover.jpg", "no");
    assert!(
        scratch.ok("build gpt --input validation=texts").stderr.contains("not read: `cover.jpg`")
    );
    assert_eq!(read(&scratch, "texts"), ids(&["first", "third", "second"]));
}

#[test]
fn megatron_files_are_found_by_prefix_or_either_name() {
    let scratch = Scratch::new();
    for (dtype, width) in [(8, 2), (3, 2), (4, 4), (5, 8)] {
        megatron(&scratch, "my.v1", dtype, width, &[vec![1, 2, 256], vec![], vec![200, 256]]);
        for source in ["my.v1", "my.v1.bin", "my.v1.idx"] {
            assert_eq!(read(&scratch, source), [1, 2, 256, 200, 256], "{source}");
        }
    }
}

#[test]
fn damaged_or_mismatched_megatron_files_are_refused() {
    let scratch = Scratch::new();
    let refused = |expected: &[&str]| scratch.fails("build gpt --input data=m", expected);
    for id in [257, -1] {
        megatron(&scratch, "m", 4, 4, &[vec![id; 500]]);
        refused(&["error[token-out-of-range]", &format!("the id {id}"), "--input tokenizer"]);
    }
    megatron(&scratch, "m", 8, 2, &[vec![1; 500]]);
    scratch.write("m.bin", [0; 600]);
    refused(&["error[bad-token-file]", "600 bytes", "1,000"]);
    scratch.write("m.idx", &scratch.read("m.idx")[..40]);
    refused(&["error[bad-token-file]", "m.idx"]);
    std::fs::remove_file(scratch.path("m.idx")).unwrap();
    refused(&["error[missing-input]", "m.idx"]);
}

/// 100 documents, each of one repeated id: its own number.
fn numbered_documents(scratch: &Scratch) -> Prepared {
    let documents: Vec<_> = (0..100).map(|id| vec![id; 1 + id as usize % 9]).collect();
    megatron(scratch, "m", 8, 2, &documents);
    scratch.prepare("gpt --input data=m --set seq_len=5 --set data.split=90,6,4")
}

#[test]
fn documents_split_whole_and_a_long_text_by_tokens() {
    let scratch = Scratch::new();
    let prepared = numbered_documents(&scratch);
    let whole = |range: std::ops::Range<u32>| {
        range.flat_map(|id| vec![id; 1 + id as usize % 9]).collect::<Vec<_>>()
    };
    assert_eq!(tokens_of(&prepared, HeldOut::Validation), whole(90..96));
    assert_eq!(tokens_of(&prepared, HeldOut::Test), whole(96..100));

    scratch.write("one.txt", "a".repeat(190) + "bbbbbbbbb");
    assert_eq!(
        tokens_of(&scratch.prepare("gpt --input data=one.txt"), HeldOut::Validation),
        ids(&["bbbbbbbbb"])
    );
}

#[test]
fn each_epoch_covers_the_training_documents_in_a_new_order() {
    let scratch = Scratch::new();
    let dataset = numbered_documents(&scratch).dataset;
    // The 450 training tokens give 89 windows. Five tokens are no sample's input.
    assert_eq!(dataset.samples_per_epoch(), 89);
    let samples: Vec<_> = dataset.training().batch(0..3 * 89).unwrap();
    for epoch in samples.chunks(89) {
        let mut unseen: Vec<_> = (0..90).map(|id| 1 + id % 9).collect();
        for sample in epoch {
            assert!(
                sample
                    .labels
                    .iter()
                    .zip(&sample.tokens[1..])
                    .all(|(label, next)| *label == Some(*next))
            );
            sample.tokens.iter().for_each(|&id| unseen[id as usize] -= 1);
        }
        assert!(unseen.iter().all(|&count| count >= 0) && unseen.iter().sum::<i32>() == 5);
    }
    assert!(samples[..89].iter().any(|sample| !samples[89..178].contains(sample)));
    assert_eq!(dataset.training().batch(100..200).unwrap(), samples[100..200]);
}

#[test]
fn the_cache_is_keyed_by_content_and_tokenizer_and_repairs_itself() {
    let scratch = Scratch::new();
    let entries = || scratch.list(".cache/tokens");
    scratch.build("");
    scratch.write("renamed.txt", scratch.read("corpus.txt"));
    scratch.ok(&format!("build gpt --input data=renamed.txt {SMALL} --set optimizer.lr=1"));
    assert_eq!(entries().len(), 1);

    let tokens = format!(".cache/tokens/{}/corpus.bin", entries()[0]);
    let whole = scratch.read(&tokens);
    scratch.write(&tokens, &whole[..10]);
    scratch.build("");
    assert_eq!(scratch.read(&tokens), whole);

    scratch.build("--input tokenizer=fixtures/tokenizers/byte-level");
    assert_eq!(entries().len(), 2);
}

#[test]
fn a_long_line_without_a_space_keeps_every_token() {
    let scratch = Scratch::new();
    let letter = |at: u64| b"ACGT"[recipec_plan::random::Key::new(at).bits() as usize % 4] as char;
    let text = String::from_iter((0..3 << 20).map(letter));
    scratch.write("dna.txt", &text);
    assert!(read(&scratch, "dna.txt") == ids(&[&text]));
}
