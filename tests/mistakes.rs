//! What people get wrong at first, and what they are told.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::support::{SMALL, Scratch, json_lines, parse};

const FAMILIES: &str = "fixtures/families";

fn trained() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("");
    scratch.ok("run plan.json --out first");
    scratch
}

#[test]
fn a_wrong_path_is_told_what_it_is() {
    let scratch = trained();
    scratch.ok("export first -o exported");
    scratch.write("adapter/adapter_config.json", "{}");
    scratch.write("gemma/config.json", r#"{"model_type": "gemma"}"#);
    for (line, told) in [
        ("run gtp", "recipec run gpt"),
        ("run plam.json", "did you mean `plan.json`?"),
        ("run corpus.txt", "--input data=PATH"),
        ("check exported", "--input model=PATH"),
        ("generate fisrt", "did you mean `first`?"),
        ("export exported -o again", "a model for transformers"),
        ("build gpt --input model=exported/config.json", "bind the folder"),
        ("build finetune --input model=adapter", "an adapter, not a model"),
    ] {
        scratch.fails(line, &[told]);
    }
    for recipe in ["gpt", "finetune", "mixtral", "llava", "molmo", "translate"] {
        scratch
            .fails(&format!("build {recipe} --input model=gemma"), &["error[unsupported-model]"]);
    }
    assert_eq!(scratch.run("build gpt -o -").status, Some(2));
}

#[test]
fn a_wrong_setting_is_told_the_right_one() {
    let scratch = Scratch::new();
    for (setting, told) in [
        ("batch_size=4", "`train.global_batch`"),
        ("train.learning_rate=0.1", "`optimizer.lr`"),
        ("parallel.devices=cpu:2", "or a whole number"),
        ("parallel.devices=8", "--set train.micro_batch=2"),
        ("lora_rank=4", "bind a pretrained `model`"),
    ] {
        scratch.fails(&format!("build gpt --set {setting}"), &[told]);
    }
    let line = format!(
        "build gpt --input model={FAMILIES}/gpt2 --set lora_rank=2 --set lora_targets=c_attn"
    );
    assert_eq!(scratch.fails(&line, &["query, key, value"]).matches("error[").count(), 1);
}

#[test]
fn other_ways_to_write_a_thing_are_taken() {
    let scratch = Scratch::new();
    scratch.write("corpus.txt", b"caf\xe9 au lait\n".repeat(200));
    scratch.build("--set optimizer.betas=0.8,0.9 --set data.encoding=latin-1");
    assert_eq!(scratch.json("plan.json")["optimizer"]["betas"], json!([0.8, 0.9]));

    scratch.ok(&format!("build llava --input model={FAMILIES}/llava-clip --set freeze=language"));
    assert_eq!(scratch.json("plan.json")["model"]["frozen"], json!(["decoder"]));

    scratch
        .write("pairs.jsonl", json_lines(vec![json!({ "input": "Two?", "output": "Three." }); 40]));
    let shown = scratch.ok("explain finetune --input data=pairs.jsonl").stdout;
    assert!(shown.contains("User: Two? Assistant:⟦ Three."), "{shown}");
}

#[test]
fn what_is_probably_not_meant_gets_a_warning() {
    let scratch = trained();
    let llama = format!("build gpt --input model={FAMILIES}/llama --input tokenizer={FAMILIES}");
    for (line, told) in [
        (&*format!("{llama}/t5"), "not the model's own tokenizer"),
        ("build llava --input images=fixtures/families/images", "no record names a picture's file"),
        ("run first --out second", "starts again from step 1"),
        ("run first --set train.steps=3", "at step 8 already"),
    ] {
        let said = scratch.ok(line).stderr;
        assert!(said.contains(told), "{line}\n{said}");
    }
    assert!(!scratch.ok(&format!("{llama}/llama")).stderr.contains("own tokenizer"));
}

#[test]
fn a_folder_of_data_may_hold_the_plan_and_the_run() {
    let scratch = Scratch::new();
    scratch.write("work/corpus.txt", scratch.read("corpus.txt"));
    scratch.ok(&format!("build gpt --input data=work {SMALL} -o work/plan.json"));
    let line = format!("run gpt --input data=work {SMALL} --out work/runs/gpt");
    scratch.ok(&format!("{line} --stop-after 3"));
    assert!(scratch.ok(&line).stderr.contains("resuming after step 3"));
}

#[test]
fn moved_data_keeps_its_splits_in_eval() {
    let scratch = trained();
    let measured = |rest: &str| parse(scratch.ok(&format!("eval first --json {rest}")).stdout);
    let (own, whole) = (measured(""), measured("--input data=corpus.txt"));
    assert!(whole["samples"].as_u64() > own["samples"].as_u64());
    scratch.fails("eval first --test", &["no test split"]);
    scratch.fails("eval first --test --input data=corpus.txt", &["error[no-effect]"]);

    fs::rename(scratch.path("corpus.txt"), scratch.path("moved.txt")).unwrap();
    scratch.fails("eval first", &["--input data=PATH"]);
    assert_eq!(measured("--input data=moved.txt"), own);
    assert_eq!(measured("--input validation=moved.txt"), whole);
}

#[test]
fn prompts_can_come_from_a_pipe() {
    let scratch = trained();
    let mut command = scratch.command("generate first --prompts - --max-tokens 2 --json");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"One\nTwo\n").unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(
        Vec::from_iter(output.lines().map(|line| parse(line)["prompt"].take())),
        ["One", "Two"]
    );
}
