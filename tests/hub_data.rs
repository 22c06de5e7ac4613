//! `hf:datasets/…`, against a hub on the loopback interface with the documented routes, and blends.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use recipec_data::HeldOut;
use recipec_store::digest;
use serde_json::{Value, json};

use crate::support::{Scratch, chat, json_lines, parse};

const COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";
const CARD: &str = "---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: en/train-*
  - split: test_sft
    path: [en/held-*]
- config_name: de
  data_files: de/*.jsonl
---
# Sums
";
const ODD_CARD: &str = "---
configs:
- {config_name: nested, field: rows}
- {config_name: broken, data_files: [a.jsonl, 'b[.jsonl']}
---";
const BUILD: &str = "finetune --set size=tiny --set train.steps=1 --input data=hf:datasets/org/";

fn records(word: &str, count: usize) -> String {
    json_lines((0..count).map(|n| chat(&format!("{n}?"), word, &[])))
}

fn files(repository: &str) -> Vec<(&'static str, String)> {
    match repository {
        "listed" => vec![
            ("README.md", CARD.to_owned()),
            ("en/train-0.jsonl", records("a", 20)),
            ("en/train-1.jsonl", records("b", 20)),
            ("en/held-0.jsonl", records("c", 7)),
            ("de/test.jsonl", records("d", 60)),
        ],
        "named" => vec![
            ("data/train_sft-00000-of-00001.jsonl", records("a", 30)),
            ("data/validation-00000-of-00001.jsonl", records("b", 5)),
        ],
        "odd" => vec![("README.md", ODD_CARD.to_owned()), ("a.jsonl", records("a", 9))],
        _ => vec![("loader.py", String::new())],
    }
}

fn answer(path: &str) -> Option<String> {
    let Some(rest) = path.strip_prefix("/api/datasets/org/") else {
        let (name, file) =
            path.strip_prefix("/datasets/org/")?.split_once(&format!("/resolve/{COMMIT}/"))?;
        return Some(files(name).into_iter().find(|it| it.0 == file)?.1);
    };
    let entry = |(path, text): (&str, String)| {
        let oid = digest::of_bytes(text.as_bytes()).replace("sha256:", "");
        let lfs = path.ends_with(".jsonl").then(|| json!({ "oid": oid }));
        json!({ "type": "file", "path": path, "size": text.len(), "oid": oid[..40], "lfs": lfs })
    };
    match rest.split_once('/')? {
        (_, "revision/main") => Some(json!({ "sha": COMMIT }).to_string()),
        (name, _) => Some(Value::from_iter(files(name).into_iter().map(entry)).to_string()),
    }
}

fn with_hub() -> Scratch {
    let (mut scratch, listener) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    scratch.variables = vec![("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()))];
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|it| !it.is_empty());
            let found = answer(Vec::from_iter(head)[0].split(' ').nth(1).unwrap());
            let (status, body) = found.map_or((404, String::new()), |body| (200, body));
            _ = write!(
                stream,
                "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    scratch
}

#[test]
fn a_source_gives_one_split_of_one_subset() {
    let scratch = with_hub();
    for (rest, expected) in [
        ("listed", [38, 2]),
        ("listed,subset=de", [57, 3]),
        ("listed,split=test_sft --set data.split=100", [7, 0]),
        ("listed --input validation=hf:datasets/org/listed,split=test_sft", [40, 7]),
        ("named@main --input validation=hf:datasets/org/named", [30, 5]),
    ] {
        let samples =
            &parse(scratch.ok(&format!("explain {BUILD}{rest} --json")).stdout)["data"]["samples"];
        assert_eq!(
            [&samples["train"], &samples["validation"]],
            expected.map(Value::from).each_ref(),
            "{rest}"
        );
    }
    for (rest, expected) in [
        ("listed,subset=fr", "`en`"),
        ("listed,split=dev", "`test_sft`"),
        ("listed,part=1", "names no repository"),
        (
            "listed --input validation=hf:datasets/org/listed,split=train",
            "both held out and trained on",
        ),
        ("odd,subset=nested", "the option `field`"),
        ("odd,subset=broken", "malformed pattern"),
        ("scripted", "its own code is never run"),
    ] {
        scratch.fails(&format!("build {BUILD}{rest}"), &[expected]);
    }
}

#[test]
fn a_data_set_is_pinned_and_cached_like_a_model() {
    let mut scratch = with_hub();
    assert!(
        scratch.ok(&format!("build {BUILD}listed,subset=en")).stderr.contains("and not `test_sft`")
    );
    let source = &scratch.json("plan.json")["inputs"]["data"][0];
    assert_eq!(
        (&source["commit"], &source["files"]),
        (&json!(COMMIT), &json!(["en/train-0.jsonl", "en/train-1.jsonl"]))
    );
    let snapshot = scratch.path(&format!(".hf/hub/datasets--org--listed/snapshots/{COMMIT}"));
    assert!(snapshot.join("en/train-0.jsonl").is_symlink() && !snapshot.join("de").exists());

    scratch.variables.push(("HF_HUB_OFFLINE", "1".into()));
    scratch.ok("run plan.json --out run");
    scratch.ok("run run/settings.yaml --out again");
    assert_eq!(scratch.metric("again", "loss"), scratch.metric("run", "loss"));
}

#[test]
fn conversations_blend_by_weights() {
    let scratch = Scratch::new();
    scratch.write("few.jsonl", records("a", 20));
    scratch.write("many.jsonl", records("b", 200));
    let blend = "finetune --set size=tiny --input data=few.jsonl --input data=many.jsonl --set data.weights=3,1";
    let dataset = scratch.prepare(blend).dataset;
    let samples = dataset.training().batch(0..200).unwrap();
    let of_few = samples.iter().filter(|sample| sample.labels.contains(&Some(b'a'.into())));
    assert_eq!((of_few.count(), dataset.held_out_samples(HeldOut::Validation)), (150, 11));
    scratch.fails(&format!("build {blend} --set packing=true"), &["beside `packing`"]);
}
