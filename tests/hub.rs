//! `hf:` inputs, against a small hub on the loopback interface that serves a fixture.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use recipec_data::digest;
use serde_json::json;

use crate::support::{Scratch, repository};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const FILES: [&str; 4] =
    ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
const BUILD: &str = "build gpt --set seq_len=16 --set train.steps=1 --input model=hf:org/";

/// Each request for weights: "whole", or its range.
type Log = Arc<Mutex<Vec<String>>>;

fn content(name: &str) -> Vec<u8> {
    std::fs::read(repository().join("tests/fixtures/families/qwen2").join(name)).unwrap()
}

/// `org/gated` needs a token, `org/corrupt` serves other weights than it lists, and every
/// download of whole weights breaks off after 1000 bytes.
fn answer(mut stream: TcpStream, log: &Log) {
    let lines: Vec<_> = BufReader::new(&stream)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| {
        lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()))
    };
    let path = lines[0].split(' ').nth(1).unwrap();
    let mut send = |status: &str, length: usize, body: &[u8]| {
        let head =
            format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
        _ = stream.write_all(&[head.as_bytes(), body].concat());
    };
    if path.contains("/gated/") && header("authorization: ").as_deref() != Some("bearer secret") {
        return send("401 Unauthorized\r\nx-error-code: GatedRepo", 0, b"");
    }
    let entry = |name: &str| {
        let (size, oid) =
            (content(name).len(), digest::of_bytes(&content(name)).replace("sha256:", ""));
        json!({ "type": "file", "path": name, "size": size, "oid": oid[..40], "lfs": name.starts_with("model").then(|| json!({ "oid": oid })) })
    };
    let mut body = match path {
        _ if path.contains("/absent/") => return send("404 Not Found", 0, b""),
        _ if path.ends_with("/revision/main") => json!({ "sha": COMMIT }).to_string().into_bytes(),
        _ if path.contains(&format!("/tree/{COMMIT}")) => {
            json!(FILES.map(entry)).to_string().into_bytes()
        }
        _ => content(path.split_once(&format!("/resolve/{COMMIT}/")).unwrap().1),
    };
    if !path.ends_with(".safetensors") {
        return send("200 OK", body.len(), &body);
    }
    *body.last_mut().unwrap() ^= u8::from(path.contains("/corrupt/"));
    let range = header("range: bytes=");
    log.lock().unwrap().push(range.clone().unwrap_or("whole".into()));
    let Some((first, last)) = range.as_ref().and_then(|range| range.split_once('-')) else {
        return send("200 OK", body.len(), &body[..1000]);
    };
    let part = &body[first.parse().unwrap()..=last.parse().unwrap_or(body.len() - 1)];
    send("206 Partial Content", part.len(), part);
}

fn with_hub() -> (Scratch, Log) {
    let (listener, log) = (TcpListener::bind("127.0.0.1:0").unwrap(), Log::default());
    let mut scratch = Scratch::new();
    scratch.variables.push(("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap())));
    scratch.variables.push(("HF_HUB_OFFLINE", "0".into()));
    let requests = log.clone();
    std::thread::spawn(move || {
        listener.incoming().for_each(|stream| answer(stream.unwrap(), &requests))
    });
    (scratch, log)
}

#[test]
fn build_reads_headers_and_fetch_downloads_for_offline_use() {
    let (mut scratch, log) = with_hub();
    scratch.ok(&format!("{BUILD}model"));
    assert_eq!(scratch.json("plan.json")["inputs"]["model"][0]["commit"], COMMIT);
    assert!(log.lock().unwrap().iter().all(|range| range == "0-7" || range.starts_with("8-")));
    let plan = scratch.read("plan.json");

    scratch.ok("run plan.json --out from-copy --input model=fixtures/families/qwen2");
    scratch.ok("fetch plan.json");
    assert!(log.lock().unwrap().ends_with(&["whole".into(), "1000-".into()]));
    assert!(
        scratch
            .path(&format!(".hf/hub/models--org--model/snapshots/{COMMIT}/model.safetensors"))
            .is_symlink()
    );

    scratch.variables.push(("HF_HUB_OFFLINE", "1".into()));
    scratch.ok("run plan.json --out offline");
    assert_eq!(scratch.metric("offline", "loss"), scratch.metric("from-copy", "loss"));
    scratch.ok(&format!("{BUILD}model"));
    assert_eq!(scratch.read("plan.json"), plan);
    scratch.fails(&format!("{BUILD}other"), &["HF_HUB_OFFLINE is set"]);
}

#[test]
fn missing_gated_and_corrupt_repositories_say_so() {
    let (mut scratch, _) = with_hub();
    scratch.fails(&format!("{BUILD}absent"), &["error[hub]", "missing"]);
    scratch.fails(&format!("{BUILD}../up"), &["names no repository"]);
    scratch.fails(&format!("{BUILD}gated"), &["this repository is gated", "HF_TOKEN"]);
    scratch.ok(&format!("{BUILD}corrupt"));
    scratch.fails("run plan.json --out run", &["does not have the digest"]);
    assert!(!scratch.path("run").exists());
    scratch.variables.push(("HF_TOKEN", "secret".into()));
    scratch.ok(&format!("{BUILD}gated"));
}
