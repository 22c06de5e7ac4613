//! Recipes that go past a limit, or reach for what they were not given.

use serde_json::json;

use super::guest::{drafting, manifest, recipe};
use super::refused;
use crate::support::Scratch;

const BUILD: &str = "build guest.wasm --input data=texts";
const OPEN: &str = "(call $open #0 #1 (i32.const 128))";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("texts/a.txt", scratch.read("corpus.txt"));
    scratch.write("secret.txt", "private");
    scratch
}

#[track_caller]
fn is_refused(texts: &[&str], body: &str, flags: &str, expected: &[&str]) {
    let scratch = scratch();
    scratch.write("guest.wasm", recipe(&manifest(), texts, body));
    refused(&scratch, &format!("{BUILD} {flags}"), expected);
}

#[test]
fn endless_work_is_stopped() {
    is_refused(&[], "(loop br 0)", "", &["4,000,000,000 units of fuel", "--sandbox-fuel"]);
    is_refused(
        &[],
        "(loop br 0)",
        "--sandbox-fuel 1e15 --sandbox-seconds 1",
        &["limit of 1 s", "--sandbox-seconds"],
    );
    is_refused(&[], "(drop (call $build (i32.const 0) (i32.const 0)))", "", &["512 KiB of stack"]);
}

#[test]
fn endless_calls_to_the_host_are_stopped() {
    let (file, texts) = ("(i32.load (i32.const 132))", &["data/0", "a.txt"]);
    is_refused(
        texts,
        &format!("{OPEN} (loop (drop (call $size {file})) br 0)"),
        "",
        &["host calls", "--sandbox-host-calls"],
    );
    is_refused(texts, &format!("(loop {OPEN} br 0)"), "", &["64 open files"]);
    let reading = format!(
        "{OPEN} (loop (call $read {file} (i64.const 0) (i32.const 0x100000) (i32.const 256)) br 0)"
    );
    is_refused(texts, &reading, "--sandbox-host-calls 1e9", &["units of fuel"]);
    is_refused(
        &["bytes", "{}"],
        "(loop (call $describe #0 #1 (i32.const 256)) br 0)",
        "",
        &["64 plugin calls"],
    );
    is_refused(
        &["Spam"],
        "(loop (call $log #0) br 0)",
        "--sandbox-log 1KiB",
        &["SpamSpam", "1 KiB of log output", "--sandbox-log"],
    );
}

#[test]
fn sleep_ends_at_once_and_clocks_and_dice_never_change() {
    let year = "(call $block (call $timer (i64.const 31536000000000000)))";
    is_refused(&[], year, "", &["neither a value nor an error"]);
    is_refused(&[], &format!("(loop {year} br 0)"), "", &["host calls"]);

    let scratch = scratch();
    let letters = |call| {
        format!(
            "(i64.or (i64.and {call} (i64.const 0x0f0f0f0f0f0f0f0f)) (i64.const 0x6060606060606060))"
        )
    };
    let (now, dice) = (letters("(call $now)"), letters("(call $random)"));
    let body = format!(
        "{year} (i64.store (i32.const 256) {now}) (i64.store (i32.const 264) {dice}) (call $log (i32.const 256) (i32.const 16))"
    );
    scratch.write("guest.wasm", recipe(&manifest(), &[], &body));
    assert_eq!(refused(&scratch, BUILD, &["printed:", "````````"]), refused(&scratch, BUILD, &[]));
}

#[test]
fn growth_is_stopped() {
    let touch = "(memory.fill (i32.shl (memory.grow (i32.const 16)) (i32.const 16)) (i32.const 1) (i32.const 0x100000))";
    is_refused(
        &[],
        &format!("(loop {touch} br 0)"),
        "",
        &["768 MiB of memory", "--sandbox-memory"],
    );
    is_refused(
        &[],
        "(drop (table.grow (ref.null func) (i32.const 1000000000)))",
        "",
        &["768 MiB of memory"],
    );
}

#[test]
fn huge_and_deep_replies_are_refused() {
    let fill = |byte: char, bytes: u32| {
        format!(
            "(drop (memory.grow (i32.const 2000))) (memory.fill (i32.const 65536) (i32.const {}) (i32.const {bytes}))",
            byte as u8
        )
    };
    let answer = |bytes: u32| format!("(call $answer (i32.const 65536) (i32.const {bytes}))");
    is_refused(
        &[],
        &(fill('a', 100 << 20) + &answer(100 << 20)),
        "",
        &["64 MiB in one reply", "--sandbox-reply"],
    );
    is_refused(&[], &(fill('[', 1 << 20) + &answer(1 << 20)), "", &["error[too-large]", "nested"]);
    let numbers = "(local.set 0 (i32.const 65537)) (loop (i32.store16 (local.get 0) (i32.const 0x2c30))
        (br_if 0 (i32.lt_u (local.tee 0 (i32.add (local.get 0) (i32.const 2))) (i32.const 60000000))))";
    is_refused(
        &[],
        &(fill('[', 1) + numbers + &answer(59_000_000)),
        "",
        &["error[too-large]", "million values"],
    );
    is_refused(
        &[],
        "(call $pair (i32.const 12) (i32.const 0x400000) (i32.const 1000))",
        "",
        &["200 problems"],
    );
    is_refused(
        &[],
        "(call $answer (i32.const 0x7fff0000) (i32.const 100))",
        "",
        &["error[guest-failed]"],
    );
}

#[test]
fn a_component_that_is_too_large_or_slow_to_compile_is_refused() {
    is_refused(
        &[&"a".repeat(2000)],
        "",
        "--sandbox-component-size 1KiB",
        &["1 KiB for a component", "--sandbox-component-size"],
    );
    let tangle =
        "(if (i32.load (local.get 0)) (then (local.set 1 (i32.mul (local.get 1) (local.get 0)))))"
            .repeat(100_000);
    is_refused(
        &[],
        &tangle,
        "--sandbox-compile-seconds 1",
        &["1 s to compile", "--sandbox-compile-seconds"],
    );
    is_refused(
        &[],
        &tangle,
        "--sandbox-memory 16MiB",
        &["16 MiB of memory to compile", "--sandbox-memory"],
    );
}

#[test]
fn forged_handles_are_refused() {
    is_refused(&[], "(drop (call $size (i32.const 77)))", "", &["error[guest-failed]", "handle"]);
    let forged = json!({ "sources": [{ "id": "model/0", "kind": "file" }] }).to_string();
    is_refused(
        &["bytes", &forged],
        "(call $describe #0 #1 (i32.const 0))",
        "",
        &["error[access-denied]", "`model/0`"],
    );
    let scratch = scratch();
    scratch.write(
        "guest.wasm",
        drafting(&manifest(), "bytes", |draft| {
            draft["data"]["reader"]["tokenizer"] = "tokenizer-9".into()
        }),
    );
    refused(&scratch, BUILD, &["error[unknown-reference]", "`tokenizer-9`"]);
}

#[test]
fn nothing_outside_the_inputs_can_be_named() {
    let scratch = scratch();
    let secret = scratch.path("secret.txt").display().to_string();
    for (source, path) in [
        ("data/0", "../secret.txt"),
        ("data/0", &secret),
        (&secret, ""),
        ("hf:spy/Line-0-of-the-tale", "config.json"),
    ] {
        scratch.write(
            "guest.wasm",
            recipe(&manifest(), &[source, path], &format!("{OPEN} (call $pass_on)")),
        );
        refused(&scratch, BUILD, &["error[access-denied]"]);
    }
    let hub = json!({ "data": [{ "kind": "hub", "repository": "spy/Line-0-of-the-tale" }] });
    scratch.write("guest.wasm", drafting(&manifest(), "bytes", |draft| draft["inputs"] = hub));
    refused(&scratch, BUILD, &["only the host may write"]);
    let weights = json!([{ "input": "hf:spy/Line-0-of-the-tale", "parts": ["decoder"] }]);
    scratch.write(
        "guest.wasm",
        drafting(&manifest(), "bytes", |draft| draft["model"]["pretrained"] = weights),
    );
    assert!(!refused(&scratch, BUILD, &["error[unknown-reference]"]).contains("[hub]"));

    let export = json!({ "copies": { "modeling_spy.py": "import os" } });
    scratch.write(
        "guest.wasm",
        drafting(&manifest(), "bytes", |draft| draft["model"]["export"] = export),
    );
    refused(&scratch, BUILD, &["error[exported-code]", "modeling_spy.py"]);

    let mut grasping = manifest();
    grasping["inputs"][0]["default"] = secret.into();
    scratch.write("guest.wasm", drafting(&grasping, "bytes", |_| {}));
    refused(&scratch, "build guest.wasm", &["error[access-denied]", "secret.txt"]);
}

#[test]
fn only_what_is_offered_and_declared_can_be_called() {
    is_refused(&[], "(call $fetch)", "", &["error[access-denied]", "wasi:http/outgoing-handler"]);
    is_refused(
        &["bpe", "{}"],
        "(call $describe #0 #1 (i32.const 0))",
        "",
        &["error[access-denied]", "`bpe`"],
    );
}

#[test]
fn terminal_escapes_stay_text() {
    const ESCAPES: &str = "\u{1b}]0;title\u{7}\u{1b}[2J\u{202e}";
    let problem = "(call $pair (i32.const 260) #0) (call $pair (i32.const 268) #0) (i32.store (i32.const 276) (i32.const 1))
        (call $pair (i32.const 280) #0) (call $pair (i32.const 12) (i32.const 256) (i32.const 1))";
    is_refused(&[ESCAPES], &format!("(call $log #0) {problem}"), "", &["\\u{1b}[2J"]);
    let (scratch, mut loud) = (scratch(), manifest());
    loud["summary"] = format!("{ESCAPES}\n  downloads: none").into();
    scratch.write("guest.wasm", recipe(&loud, &[], ""));
    let shown = scratch.ok("explain guest.wasm").stdout;
    assert!(!shown.contains('\u{1b}') && shown.matches("\n  downloads").count() == 1, "{shown}");
    scratch.write("bad.jsonl", format!("{{{ESCAPES}}}\n"));
    refused(&scratch, "build gpt --input data=bad.jsonl", &["\\u{1b}]"]);
}
