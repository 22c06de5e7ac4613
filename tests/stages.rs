//! The `llava` recipe from end to end: its stages, freezing, and using what it trained.

use std::fs;

use crate::families::CONVERSATIONS;
use crate::support::{Scratch, assert_close, parse};
use crate::training::assert_same_run;

/// The parts that a checkpoint's file holds tensors of.
fn parts(scratch: &Scratch, file: &str) -> Vec<String> {
    let tensors =
        candle_core::safetensors::load(scratch.path(file), &candle_core::Device::Cpu).unwrap();
    let parts: std::collections::BTreeSet<_> =
        tensors.keys().map(|name| name.split('.').next().unwrap().to_owned()).collect();
    parts.into_iter().collect()
}

#[test]
fn two_stages_train_their_parts_and_refer_to_the_rest() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/clip", "tower");
    let common =
        format!("{CONVERSATIONS} --set template=v1 --set train.steps=6 --set optimizer.lr=0.01");
    scratch.ok(&format!(
        "run llava --input vision=tower --input language=fixtures/families/llama {common} --out one"
    ));
    scratch.ok(&format!("run llava --input model=one {common} --out two"));
    for file in ["model.safetensors", "optimizer.safetensors"] {
        assert_eq!(parts(&scratch, &format!("one/checkpoints/step-6/{file}")), ["connector"]);
        assert_eq!(
            parts(&scratch, &format!("two/checkpoints/step-6/{file}")),
            ["connector", "decoder"]
        );
    }
    let [first, second] = ["one", "two"].map(|run| scratch.metric(run, "val_loss"));
    assert_close(&scratch.metric("two", "loss")[..1], &first, 1e-6);
    assert!(second[0] < first[0] && first[0] < scratch.metric("one", "loss")[0]);

    let loss = |rest: &str| {
        parse(scratch.ok(&format!("eval two --json {rest}")).stdout)["loss"].as_f64().unwrap()
    };
    assert_close(
        &[loss(""), loss("--input data=fixtures/families/conversations.jsonl")],
        &[second[0]; 2],
        1e-9,
    );
    assert_ne!(loss("--set data.seq_len=200 --set data.on_bad_sample=skip"), second[0]);
    scratch.ok("export two -o out");
    assert_eq!(scratch.json("out/config.json")["text_config"]["model_type"], "llama");

    fs::rename(scratch.path("tower"), scratch.path("moved")).unwrap();
    let ask = "generate one --image fixtures/families/images/tall.png --max-tokens 2";
    scratch.fails(ask, &["error[missing-input]", "--input vision=PATH"]);
    scratch.ok(&format!("{ask} --input vision=moved"));
    scratch.fails("check two", &["error[missing-input]"]);
    scratch.ok("check two --input vision=moved");
    scratch.ok("generate two --prompt Why? --max-tokens 2 --input vision=moved");
}

#[test]
fn a_resumed_run_with_pictures_is_bit_identical() {
    let scratch = Scratch::new();
    let settings = "--set dropout=0.1 --set train.steps=5 --set train.global_batch=2";
    scratch.ok(&format!(
        "build llava --input model=fixtures/families/idefics3 {CONVERSATIONS} {settings}"
    ));
    for run in ["whole", "parts --stop-after 2", "parts"] {
        scratch.ok(&format!("run plan.json --out {run}"));
    }
    assert_same_run(&scratch, "parts", "whole", 5);
}

#[test]
fn a_caption_ends_at_a_token_that_holds_the_line_end() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/qwen2", "language");
    let mut tokenizer = scratch.json("language/tokenizer.json");
    let mut merged = tokenizer["added_tokens"][0].clone();
    let id = scratch.prepare("gpt --input tokenizer=language").plan.tokenizer().unwrap().vocab_size;
    (merged["id"], merged["content"], merged["special"]) = (id.into(), ".\n".into(), false.into());
    tokenizer["added_tokens"].as_array_mut().unwrap().push(merged);
    scratch.write("language/tokenizer.json", tokenizer.to_string());
    scratch.write("one.jsonl", r#"{"image": "wide.png", "caption": "a cat."}"#);
    let data =
        "--input data=one.jsonl --input images=fixtures/families/images --set data.split=100";
    let settings =
        "--set freeze=[] --set train.steps=80 --set train.global_batch=1 --set optimizer.lr=0.02";
    scratch.ok(&format!("run llava --input language=language {data} {settings}"));
    let output =
        scratch.ok("generate runs/llava --greedy --image fixtures/families/images/wide.png");
    assert_eq!(output.stdout, "a cat.\n");
}

#[test]
fn a_fresh_model_learns_to_tell_two_pictures_apart() {
    let scratch = Scratch::new();
    scratch.write(
        "two.jsonl",
        r#"{"image": "wide.png", "caption": "sea"} {"image": "tall.png", "caption": "tree"}"#,
    );
    let data = "--input data=two.jsonl --input validation=two.jsonl --set data.allow_overlap=true --input images=fixtures/families/images";
    let output = scratch.ok(&format!("run llava {data} --set template=plain --set train.steps=150 --set train.global_batch=2 --set eval.answers=9"));
    assert!(output.stdout.contains("2 of 2 held-out answers are exact"), "{}", output.stdout);
    let output = scratch
        .ok("generate runs/llava --greedy --image fixtures/families/images/tall.png --prompt Why?");
    assert_eq!(output.stdout, "tree\n");
    assert!(output.stderr.contains("leaves the question out"));
}
