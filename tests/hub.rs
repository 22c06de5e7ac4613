//! `hf:` inputs, against a small hub on the loopback interface that serves a fixture.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use recipec_store::digest;
use serde_json::json;

use crate::support::{Scratch, repository};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const FILES: [&str; 4] =
    ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
const BUILD: &str = "build gpt --set seq_len=16 --set train.steps=1 --input model=hf:org/";

#[derive(Default)]
struct Hub {
    /// Each request for weights: "whole", or its range.
    log: Mutex<Vec<String>>,
    /// Each request's target, as it was written.
    targets: Mutex<Vec<String>>,
    busy_since: OnceLock<Instant>,
    is_down: AtomicBool,
}

fn content(name: &str) -> Vec<u8> {
    std::fs::read(repository().join("tests/fixtures/families/qwen2").join(name)).unwrap()
}

/// `org/gated` needs a token, `org/corrupt` serves other weights than it lists, and every
/// download of whole weights breaks off after 1000 bytes. `org/busy` is rate-limited at first. It
/// lists files on two pages, as a mirror does.
fn answer(mut stream: TcpStream, hub: &Hub) {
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
    hub.targets.lock().unwrap().push(path.to_owned());
    if hub.is_down.load(Ordering::Relaxed) {
        return;
    }
    if path.contains("/busy/")
        && hub.busy_since.get_or_init(Instant::now).elapsed() < Duration::from_secs(2)
    {
        return send("429 Too Many Requests\r\nratelimit: \"api\";r=0;t=2", 0, b"");
    }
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
        _ if path.ends_with("cursor=2") => json!([entry(FILES[3])]).to_string().into_bytes(),
        _ if path.contains(&format!("/tree/{COMMIT}")) => {
            let page = json!(FILES.map(entry)[..3]).to_string();
            let link = "link: <http://upstream.invalid/tree?recursive=true&cursor=2>; rel=\"next\"";
            return send(&format!("200 OK\r\n{link}"), page.len(), page.as_bytes());
        }
        _ => content(path.split_once(&format!("/resolve/{COMMIT}/")).unwrap().1),
    };
    if !path.ends_with(".safetensors") {
        return send("200 OK", body.len(), &body);
    }
    *body.last_mut().unwrap() ^= u8::from(path.contains("/corrupt/"));
    let range = header("range: bytes=");
    hub.log.lock().unwrap().push(range.clone().unwrap_or("whole".into()));
    let Some((first, last)) = range.as_ref().and_then(|range| range.split_once('-')) else {
        return send("200 OK", body.len(), &body[..1000]);
    };
    let part = &body[first.parse().unwrap()..=last.parse().unwrap_or(body.len() - 1)];
    send("206 Partial Content", part.len(), part);
}

/// With its address.
fn serve() -> (String, Arc<Hub>) {
    let (listener, hub) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Hub>::default());
    let (address, own) = (format!("http://{}", listener.local_addr().unwrap()), hub.clone());
    std::thread::spawn(move || {
        listener.incoming().for_each(|stream| answer(stream.unwrap(), &own))
    });
    (address, hub)
}

fn with_hub() -> (Scratch, Arc<Hub>) {
    let (mut scratch, (address, hub)) = (Scratch::new(), serve());
    scratch.variables = vec![("HF_ENDPOINT", address)];
    (scratch, hub)
}

#[test]
fn build_reads_headers_and_fetch_downloads_for_offline_use() {
    let (mut scratch, hub) = with_hub();
    scratch.ok(&format!("{BUILD}model"));
    assert_eq!(scratch.json("plan.json")["inputs"]["model"][0]["commit"], COMMIT);
    assert!(hub.log.lock().unwrap().iter().all(|range| range == "0-7" || range.starts_with("8-")));
    assert!(
        scratch.json("plan.json")["inputs"]["model"][0]["files"]
            .as_array()
            .unwrap()
            .contains(&FILES[3].into())
    );
    let plan = scratch.read("plan.json");

    scratch.ok("run plan.json --out from-copy --input model=fixtures/families/qwen2");
    scratch.ok("fetch plan.json");
    assert!(hub.log.lock().unwrap().ends_with(&["whole".into(), "1000-".into()]));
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

#[test]
fn a_rate_limit_is_waited_out() {
    let (scratch, hub) = with_hub();
    assert!(scratch.ok(&format!("{BUILD}busy")).stderr.contains("asks to wait 2 s"));
    let targets = hub.targets.lock().unwrap();
    assert_eq!(targets.iter().filter(|target| target.ends_with("/revision/main")).count(), 2);
}

#[test]
fn the_variables_are_those_of_huggingface_hub() {
    let (mut scratch, _) = with_hub();
    scratch.variables.push(("HOME", scratch.path("home").display().to_string()));
    scratch.write("home/mine", "secret\n");
    scratch.write("home/hf/token", "secret");
    let usual = scratch.variables.clone();
    for (variables, cache) in [
        (&[("HF_HOME", "~/hf")][..], "home/hf/hub"),
        (
            &[
                ("HF_TOKEN_PATH", "~/mine"),
                ("HF_HUB_CACHE", "$HOME/new"),
                ("HUGGINGFACE_HUB_CACHE", "old"),
            ],
            "home/new",
        ),
        (&[("HUGGING_FACE_HUB_TOKEN", "secret"), ("HUGGINGFACE_HUB_CACHE", "old")], "old"),
    ] {
        scratch.variables.clone_from(&usual);
        scratch.variables.extend(variables.iter().map(|(name, value)| (*name, value.to_string())));
        scratch.ok(&format!("{BUILD}gated"));
        assert!(scratch.path(cache).join("models--org--gated").is_dir(), "{cache}");
    }
    scratch
        .variables
        .extend([("HF_HUB_CACHE", "empty".into()), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1".into())]);
    scratch.fails(&format!("{BUILD}gated"), &["is gated"]);
    scratch.variables.push(("TRANSFORMERS_OFFLINE", "yes".into()));
    scratch.fails(&format!("{BUILD}model"), &["HF_HUB_OFFLINE is set"]);
}

#[test]
fn the_proxy_is_the_one_for_the_endpoints_scheme() {
    let ((mut scratch, hub), (address, proxy)) = (with_hub(), serve());
    let counts =
        || [&hub, &proxy].map(|it| std::mem::take(&mut *it.targets.lock().unwrap()).len().min(1));
    for (number, (name, value, expected)) in [
        ("HTTPS_PROXY", address.clone(), [1, 0]),
        ("ALL_PROXY", address.clone(), [0, 1]),
        ("http_proxy", address.clone(), [0, 1]),
        ("ALL_PROXY", address.replace("http", "socks5"), [0, 1]),
        ("NO_PROXY", "127.0.0.1".into(), [1, 0]),
    ]
    .into_iter()
    .enumerate()
    {
        scratch.variables.push((name, value));
        scratch.ok(&format!("{BUILD}model-{number}"));
        assert_eq!(counts(), expected, "{name}");
    }
}

#[test]
fn the_cache_stands_in_while_the_hub_is_down() {
    let (scratch, hub) = with_hub();
    let run =
        "run gpt --set seq_len=16 --set train.steps=2 --set lora_rank=2 --input model=hf:org/model";
    scratch.ok(&format!("{run} --out run --stop-after 1"));
    hub.is_down.store(true, Ordering::Relaxed);
    hub.targets.lock().unwrap().clear();
    assert!(scratch.ok(&format!("{run} --out run")).stderr.contains("resuming after step 1"));
    scratch.ok("export run --adapter -o adapter");
    assert_eq!(scratch.json("adapter/adapter_config.json")["revision"], COMMIT);
    assert!(hub.targets.lock().unwrap().is_empty());
    scratch.ok(&format!("{run} --out other"));
    assert_eq!(scratch.metric("other", "loss"), scratch.metric("run", "loss"));
}
