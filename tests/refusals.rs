//! Bad input gets a clear error, and nothing is lost.

use std::fs;

use crate::support::{SMALL, Scratch, prose};

#[test]
fn a_failed_build_leaves_the_old_plan() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.write("notes.wasm", "not a component");
    scratch.write("empty.txt", "");
    scratch.write("blank.jsonl", "\n{\"text\": \" \"}\n");
    scratch.write("short.txt", prose(3));
    scratch.write("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR");
    fs::create_dir(scratch.path("nothing")).unwrap();
    let (plan, files) = (scratch.read("plan.json"), scratch.list(""));
    for (arguments, expected) in [
        ("notes.wasm", ["error[not-a-component]", "notes.wasm"]),
        ("gtp", ["error[unknown-component]", "`gpt`"]),
        ("gpt --input data=corpos.txt", ["error[missing-input]", "did you mean `corpus.txt`"]),
        ("gpt --input date=corpus.txt", ["error[unknown-key]", "did you mean `data`"]),
        ("gpt --input data=empty.txt", ["error[empty-data]", "empty.txt"]),
        ("gpt --input data=blank.jsonl", ["error[empty-data]", "blank.jsonl"]),
        ("gpt --input data=nothing", ["error[empty-data]", "nothing"]),
        ("gpt --input data=short.txt", ["error[empty-data]", "one sample takes 129"]),
        ("gpt --input data=photo.png", ["error[unsupported-input]", "binary"]),
        ("gpt --set layer=2", ["error[unknown-key]", "did you mean `layers`"]),
        ("gpt --set lr=1", ["error[unknown-key]", "did you mean `optimizer.lr`"]),
        ("gpt --set train.step=2", ["error[unknown-key]", "did you mean `train.steps`"]),
        ("gpt --set size=huge", ["error[invalid-value]", "`tiny`"]),
        ("gpt --set width=30", ["error[not-divisible]", "30 is not divisible by 4"]),
        ("gpt --set rope_base=100", ["error[no-effect]", "positions=rope"]),
        ("gpt --input test=corpus.txt --set data.test=null", ["error[no-effect]", "`test`"]),
        ("gpt --input validation=corpus.txt --set data.split=9,1", ["error[conflict]", "9,1"]),
        ("gpt --input tokenizer=corpus.txt", ["error[bad-tokenizer]", "not a JSON object"]),
        ("gpt -o corpus.txt", ["error[output-in-use]", "corpus.txt"]),
    ] {
        let stderr = scratch.fails(&format!("build {arguments}"), &expected);
        assert_eq!(stderr.matches("error[").count(), 1, "{stderr}");
    }
    assert_eq!((scratch.read("plan.json"), scratch.list("")), (plan, files));
    assert_eq!(scratch.read("corpus.txt"), prose(100).as_bytes());
}

#[test]
fn parameters_settings_and_data_are_reported_together() {
    let scratch = Scratch::new();
    scratch.write("bad.jsonl", "{\"txt\": \"a\"}\n");
    scratch.fails(
        "build gpt --input data=bad.jsonl --set hedas=2 --set kv_heads=3 --set optimizer.lr=-1",
        &["[unknown-key]", "[not-divisible]", "[invalid-value]", "[bad-sample]"],
    );
}

#[test]
fn a_broken_plan_does_not_start_a_run() {
    let scratch = Scratch::new();
    scratch.build("");
    let plan = String::from_utf8(scratch.read("plan.json")).unwrap();
    for (text, expected) in [
        (String::new(), "error[invalid-json]"),
        (plan[..200].to_owned(), "cut short"),
        ("[]".to_owned(), "this is not a plan"),
        (plan.replace("\"format\": 1", "\"format\": 2"), "upgrade recipec"),
        (plan.replace("\"seed\"", "\"sead\""), "did you mean `seed`"),
        (plan.replace("\"seed\"", "\"steps\""), "error[duplicate-key]"),
        (plan.replace("\"layers\": 2,", ""), "error[missing-key]"),
        (plan.replace("\"seed\"", "\"\\u001b[2J\""), "unknown key `\\u{1b}[2J`"),
    ] {
        scratch.write("broken.json", text);
        scratch.fails("check broken.json", &[expected]);
        scratch.fails("run broken.json --out run", &[expected]);
    }
    scratch.fails("run absent.json --out run", &["absent.json"]);
    scratch
        .fails("run plan.json --out run --set optimizer.lr=1", &["error[not-execution-setting]"]);
    scratch.fails("run plan.json --out run --devices cuda", &["error[unsupported-device]"]);
    scratch.fails(
        "run gpt --out run --set width=1000000 --set layers=4000",
        &["error[out-of-memory]"],
    );
    assert!(!scratch.path("run").exists());
}

#[test]
fn a_missing_or_changed_input_is_refused_until_a_copy_is_bound() {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out run --stop-after 2");
    fs::rename(scratch.path("corpus.txt"), scratch.path("copy")).unwrap();
    scratch.fails("run plan.json --out run", &["error[missing-input]", "--input data=PATH"]);
    scratch.write("corpus.txt", prose(100).replace("Line 7", "Line 8"));
    scratch.fails("run plan.json --out run", &["error[changed-input]", "corpus.txt"]);
    scratch.fails("check plan.json", &["error[changed-input]"]);
    assert_eq!(scratch.metric("run", "step"), [1.0, 2.0]);
    assert!(
        scratch
            .ok("run plan.json --out run --input data=copy")
            .stderr
            .contains("resuming after step 2")
    );
}

#[test]
fn a_plan_cannot_name_a_file_outside_its_folder_input() {
    let scratch = Scratch::new();
    scratch.write("texts/a.txt", prose(50));
    scratch.ok("build gpt --input data=texts");
    let plan = String::from_utf8(scratch.read("plan.json")).unwrap();
    scratch.write("plan.json", plan.replace("\"a.txt\"", "\"../corpus.txt\""));
    scratch.fails("check plan.json", &["error[access-denied]"]);
}

#[test]
fn a_folder_that_holds_something_else_is_left_alone() {
    let scratch = Scratch::new();
    scratch.write("thesis/draft.txt", "precious");
    scratch.fails(&format!("run gpt {SMALL} --out thesis"), &["error[output-in-use]"]);
    assert_eq!(scratch.list("thesis"), ["draft.txt"]);

    scratch.ok(&format!("run gpt {SMALL} --out run"));
    scratch.fails("build gpt -o run/plan.json", &["this file belongs to a run"]);
    scratch.fails("run run/checkpoints/step-8", &["this is a checkpoint"]);
    let before = (scratch.read("run/plan.json"), scratch.read("run/metrics.jsonl"));
    scratch
        .fails(&format!("run gpt {SMALL} --out run --set train.seed=1"), &["train.seed: 1234 → 1"]);
    assert_eq!((scratch.read("run/plan.json"), scratch.read("run/metrics.jsonl")), before);
}

#[test]
fn wrong_usage_exits_with_2() {
    let scratch = Scratch::new();
    for line in
        ["build", "build gpt --set layers", "run gpt --devices tpu", "generate run --top-p 2"]
    {
        assert_eq!(scratch.run(line).status, Some(2), "{line}");
    }
}
