//! Preference training and distillation. `scripts/fixtures/objective_values.py` makes the fixtures.

use serde_json::json;

use crate::parity::TOLERANCE;
use crate::sharding::{STEADY, assert_independent_of_execution};
use crate::support::{Scratch, assert_close, parse};
use crate::training::assert_same_run;

const PAIRS: &str = "preference --input model=model --input data=fixtures/objectives/pairs.jsonl \
    --input validation=fixtures/objectives/pairs.jsonl --set data.allow_overlap=true";

/// With the tiny Llama, and a chat template, in `model`.
pub fn with_model() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/llama", "model");
    scratch.write(
        "model/chat_template.jinja",
        scratch.read("fixtures/objectives/chat_template.jinja"),
    );
    scratch
}

#[test]
fn three_steps_match_trl_and_pytorch() {
    let scratch = with_model();
    let cases = scratch.json("fixtures/objectives/values.json");
    assert_eq!(cases.as_object().unwrap().len(), 7);
    for (name, case) in cases.as_object().unwrap() {
        let arguments = case["arguments"].as_str().unwrap();
        scratch.ok(&format!(
            "run {arguments} --input model=model --set train.micro_batch=1 --out {name}"
        ));
        for field in ["loss", "grad_norm"] {
            let expected: Vec<f64> = serde_json::from_value(case[field].clone()).unwrap();
            assert_close(&scratch.metric(name, field), &expected, TOLERANCE);
        }
    }
}

#[test]
fn preference_losses_are_independent_of_the_execution() {
    let scratch = with_model();
    let run =
        format!("--set train.steps=3 --set train.global_batch=4 --set optimizer.lr=2e-4 {STEADY}");
    for (loss, more) in [
        ("dpo", "--set lora_rank=2 --set lora_dropout=0.2 --set quantize=nf4"),
        ("orpo", "--set dropout=0.1"),
        ("kto", "--set desirable_weight=9"),
    ] {
        scratch.ok(&format!("build {PAIRS} --set loss={loss} {run} {more}"));
        assert_independent_of_execution(&scratch, loss, 3);
        let measured = parse(scratch.ok(&format!("eval {loss} --json")).stdout);
        for name in ["loss", "reward_margin"] {
            assert_close(
                &[measured[name].as_f64().unwrap()],
                &scratch.metric(loss, &format!("val_{name}")),
                1e-5,
            );
        }
    }
    assert!(scratch.metric("kto", "kl").iter().any(|&kl| kl > 0.0));
}

#[test]
fn the_reference_stays_the_starting_model_whatever_becomes_of_its_file() {
    let scratch = with_model();
    let line = format!(
        "run {PAIRS} --set train.steps=4 --set train.global_batch=2 --set optimizer.lr=1e-3"
    );
    scratch.ok(&format!("{line} --out whole"));
    assert_close(&scratch.metric("whole", "loss")[..1], &[2_f64.ln()], 1e-6);

    scratch.ok(&format!("{line} --out parts --stop-after 1"));
    scratch.edit("parts/reference.json", |file| file["entries"][0][4] = json!(-1.0));
    scratch.ok("run parts --stop-after 2");
    std::fs::remove_file(scratch.path("parts/reference.json")).unwrap();
    scratch.ok("run parts --stop-after 3");
    scratch.ok(&format!("{line} --set dropout=0.5 --set train.seed=1 --input test=fixtures/objectives/pairs.jsonl --out other"));
    scratch.write("parts/reference.json", scratch.read("other/reference.json"));
    scratch.ok("run parts");
    assert_same_run(&scratch, "parts", "whole", 4);
}

#[test]
fn the_embedded_preferences_are_learned_and_reported() {
    let scratch = Scratch::new();
    scratch.ok("run finetune --set train.steps=30 --set eval.answers=0 --out tuned");
    let said =
        scratch.ok("run preference --input model=tuned --set train.steps=2 --out after").stdout;
    assert!(said.contains("reward margin") && said.contains("accuracy"), "{said}");
    assert_close(&scratch.metric("after", "loss")[..1], &[2_f64.ln()], 1e-6);

    scratch.ok("run preference --out run");
    assert!(*scratch.metric("run", "val_reward_accuracy").last().unwrap() > 0.9);
    let page = String::from_utf8(scratch.read("run/report.html")).unwrap();
    assert!(
        ["Reward margin", "Validation reward accuracy", "rejected"]
            .iter()
            .all(|text| page.contains(text))
    );
}

#[test]
fn settings_that_a_preference_loss_cannot_use_are_refused() {
    let scratch = Scratch::new();
    for (settings, cause) in [
        ("gamma=1", "the loss is not `simpo`"),
        ("desirable_weight=2", "the loss is not `kto`"),
        ("loss=kto --set train.global_batch=1", "a batch of one"),
        ("train.label_smoothing=0.1", "no labels to smooth"),
        ("data.scan_samples=5", "the length of every record"),
    ] {
        scratch.fails(&format!("build preference --set {settings}"), &[cause]);
    }
}

#[test]
fn distillation_is_independent_of_the_execution_and_leaves_the_teacher_behind() {
    let scratch = Scratch::new();
    scratch.copy_folder("fixtures/families/mixtral", "teacher");
    // The fresh model takes the teacher's tokenizer, and pads its vocabulary.
    scratch.write("corpus.txt", "the sea at dawn is wide and thin.\n".repeat(60));
    scratch.build(&format!(
        "--input teacher=teacher --set teacher_temperature=2 --set dropout=0.1 {STEADY}"
    ));
    assert_independent_of_execution(&scratch, "run", 8);
    let [loss, plain, taught] =
        ["loss", "cross_entropy", "divergence"].map(|name| scratch.metric("run", name)[0]);
    assert_close(&[loss], &[(plain + taught) / 2.0], 1e-9);

    let costs = |arguments: &str| parse(scratch.ok(&format!("explain {arguments} --json")).stdout);
    let finetune = "finetune --input model=fixtures/families/llama";
    let [alone, taught] = [finetune, &format!("{finetune} --input teacher=teacher")].map(costs);
    let weights =
        |costs: &serde_json::Value| costs["memory_bytes"]["cpu"]["weights"].as_u64().unwrap();
    assert_eq!(
        weights(&taught) - weights(&alone),
        4 * taught["teacher_parameters"].as_u64().unwrap()
    );
    assert!(taught["flops"].as_f64() > alone["flops"].as_f64());

    std::fs::remove_dir_all(scratch.path("teacher")).unwrap();
    scratch.fails("check plan.json", &["teacher"]);
    for line in ["eval run", "generate run --max-tokens 2", "export run -o exported"] {
        scratch.ok(line);
    }
}

#[test]
fn a_teacher_must_give_each_id_the_same_token() {
    let scratch = with_model();
    let build = "build finetune --input model=model --input teacher";
    scratch.fails(&format!("{build}=fixtures/families/qwen2"), &["the teacher's vocabulary"]);
    scratch.copy_folder("fixtures/families/mistral", "swapped");
    scratch.ok(&format!("{build}=swapped"));
    scratch.edit("swapped/tokenizer.json", |file| {
        let vocabulary = &mut file["model"]["vocab"];
        (vocabulary["Q"], vocabulary["Z"]) = (vocabulary["Z"].clone(), vocabulary["Q"].clone());
    });
    scratch.fails(&format!("{build}=swapped"), &["the teacher's vocabulary"]);
    scratch.fails("build gpt --set teacher_weight=0.3", &["no `teacher` is bound"]);
}
