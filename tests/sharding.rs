//! Several ranks, each sharding and bf16 compute what one rank does in f32.

use std::collections::HashMap;

use candle_core::{Device, Tensor};
use serde_json::json;

use crate::parity::assert_tensors_within;
use crate::support::{Scratch, assert_close};
use crate::training::assert_same_run;

pub const SHARDINGS: [&str; 3] = ["none", "optimizer", "full"];
/// Some true gradients are zero, and a smaller number would let Adam make steps of their noise.
pub const STEADY: &str = "--set optimizer.eps=1e-5";

pub fn saved(scratch: &Scratch, run: &str, file: &str) -> HashMap<String, Tensor> {
    let step = scratch.metric(run, "step").len();
    let path = scratch.path(&format!("{run}/checkpoints/step-{step}/{file}.safetensors"));
    candle_core::safetensors::load(path, &Device::Cpu).unwrap()
}

#[track_caller]
pub fn assert_matches(scratch: &Scratch, ours: &str, theirs: &str) {
    for field in ["loss", "grad_norm", "val_loss", "tokens"] {
        assert_close(&scratch.metric(ours, field), &scratch.metric(theirs, field), 1e-5);
    }
    for file in ["model", "optimizer"] {
        assert_tensors_within(
            &saved(scratch, ours, file),
            &saved(scratch, theirs, file),
            1e-5,
            ours,
        );
    }
}

fn assert_all_shardings_match_one_rank(scratch: &Scratch, name: &str) {
    let one = scratch.ok(&format!("run plan.json --out {name} --devices cpu")).stdout;
    for (ranks, shard) in [2, 3].into_iter().flat_map(|ranks| SHARDINGS.map(|shard| (ranks, shard)))
    {
        let run = format!("{name}-{ranks}-{shard}");
        let output = scratch.ok(&format!(
            "run plan.json --out {run} --devices cpu:{ranks} --set parallel.shard={shard}"
        ));
        assert!(
            output
                .stderr
                .contains(&format!("on {ranks} × CPU in f32, with `parallel.shard={shard}`"))
        );
        assert_matches(scratch, &run, name);
        let answers = |stdout: &str| stdout.lines().skip(2).map(str::to_owned).collect::<Vec<_>>();
        assert_eq!(answers(&output.stdout), answers(&one), "{run}");
    }
}

/// `plan.json` of `steps` steps gives the same with another micro-batch and with each sharding, and
/// resumes bit-identically. It leaves a run of one rank in `name`.
#[track_caller]
pub fn assert_independent_of_execution(scratch: &Scratch, name: &str, steps: u64) {
    let run = |out: &str, how: &str| {
        scratch.ok(&format!("run plan.json --out {name}{out} --devices {how}"))
    };
    run("", "cpu --set train.micro_batch=100");
    run("-small", "cpu --set train.micro_batch=1 --set train.recompute=true");
    assert_matches(scratch, &format!("{name}-small"), name);
    for (ranks, shard) in [2, 3, 2].into_iter().zip(SHARDINGS) {
        run(shard, &format!("cpu:{ranks} --set parallel.shard={shard}"));
        assert_matches(scratch, &format!("{name}{shard}"), name);
    }
    for stop in [1, steps] {
        run("-parts", &format!("cpu:2 --set parallel.shard=full --stop-after {stop}"));
    }
    assert_same_run(scratch, &format!("{name}-parts"), &format!("{name}full"), steps);
}

/// Four rows go unevenly to three ranks, in two passes of which some are empty.
fn build_gpt(scratch: &Scratch, extra: &str) {
    scratch.write("short.txt", "One window.");
    let batches = "--set train.global_batch=4 --set train.micro_batch=1 --set eval.every=3";
    scratch.build(&format!(
        "--input validation=short.txt --set layers=5 --set dropout=0.1 {batches} {STEADY} {extra}"
    ));
}

#[test]
fn gpt_on_several_ranks_matches_one() {
    let scratch = Scratch::new();
    build_gpt(&scratch, "");
    assert_all_shardings_match_one_rank(&scratch, "gpt2");
    build_gpt(&scratch, "--set style=llama --set train.recompute=true");
    assert_all_shardings_match_one_rank(&scratch, "llama");
}

#[test]
fn llava_on_several_ranks_matches_one() {
    let scratch = Scratch::new();
    // One record in five has a picture, so in each step some rank has none.
    let record = |number: usize| {
        let has_picture = number.is_multiple_of(5);
        let question =
            format!("{}What is the {number}?", if has_picture { "<image>\n" } else { "" });
        let messages = [("user", question), ("assistant", "the sea. ".repeat(1 + number % 4))];
        let messages = messages.map(|(role, content)| json!({ "role": role, "content": content }));
        format!(
            "{}\n",
            json!({ "messages": messages, "images": Vec::from_iter(has_picture.then_some("wide.png")) })
        )
    };
    scratch.write("train.jsonl", (0..5).map(record).collect::<String>());
    scratch.write("validation.jsonl", record(5));
    let inputs = "--input model=fixtures/families/llava-clip --input images=fixtures/families/images \
                  --input data=train.jsonl --input validation=validation.jsonl";
    let run = "--set train.steps=4 --set train.global_batch=5 --set train.micro_batch=2 --set eval.answers=1";
    // Everything; only the connector, behind frozen blocks; and blocks that are frozen in part.
    let frozen = [
        "[]",
        r#"["vision","decoder"]"#,
        r#"["vision","connector","decoder.embedding","decoder.blocks.0","*.mlp"]"#,
    ];
    for (number, frozen) in frozen.into_iter().enumerate() {
        scratch.ok(&format!(
            "build llava {inputs} {run} {STEADY} --set dropout=0.1 --set freeze={frozen}"
        ));
        assert_all_shardings_match_one_rank(&scratch, &format!("frozen-{number}"));
    }
}

/// One token a row leaves most experts idle on each rank.
#[test]
fn the_other_recipes_on_several_ranks_match_one() {
    let scratch = Scratch::new();
    let small = "--set width=16 --set heads=2 --set dropout=0.1";
    let adapted = "--input model=fixtures/families/llama --set lora_rank=2 --set seq_len=256";
    for (name, settings) in [
        ("mixtral", &*format!("{small} --set seq_len=1")),
        (
            "translate",
            &format!("{small} --set style=t5 --set train.recompute=true --set eval.answers=1"),
        ),
        ("tabular", small),
        ("molmo", &format!("{small} --set eval.answers=1")),
        ("finetune", &format!("{adapted} --set packing=true --set eval.answers=0")),
    ] {
        let run = "--set train.steps=3 --set train.global_batch=5 --set train.micro_batch=2 --set eval.max_samples=2";
        scratch.ok(&format!("build {name} {settings} {run} {STEADY}"));
        scratch.ok(&format!("run plan.json --out {name} --devices cpu"));
        for (ranks, shard) in [(2, "optimizer"), (3, "full")] {
            scratch.ok(&format!("run plan.json --out {name}-{shard} --devices cpu:{ranks} --set parallel.shard={shard}"));
            assert_matches(&scratch, &format!("{name}-{shard}"), name);
        }
    }
}

#[test]
fn a_checkpoint_resumes_on_other_ranks_with_another_sharding() {
    let scratch = Scratch::new();
    build_gpt(&scratch, "");
    scratch.ok("run plan.json --out whole --devices cpu");
    for (stop, ranks, shard) in
        [(2, 3, "full"), (4, 1, "none"), (6, 2, "optimizer"), (8, 4, "full")]
    {
        let execution = format!("--devices cpu:{ranks} --set parallel.shard={shard}");
        scratch.ok(&format!("run plan.json --out parts --stop-after {stop} {execution}"));
    }
    assert_matches(&scratch, "parts", "whole");
    let recorded = &scratch.json("parts/checkpoints/step-8/state.json")["execution"];
    assert_eq!(*recorded, json!({ "ranks": 4, "shard": "full", "precision": "f32" }));
}

#[test]
fn a_resume_on_the_same_ranks_is_bit_identical() {
    let scratch = Scratch::new();
    for (precision, shard) in
        [("f32", "none"), ("f32", "full"), ("bf16", "optimizer"), ("bf16", "full")]
    {
        build_gpt(
            &scratch,
            &format!("--set train.precision={precision} --set parallel.shard={shard}"),
        );
        let [whole, parts] = ["whole", "parts"].map(|run| format!("{run}-{precision}-{shard}"));
        for (run, stop) in [(&whole, 8), (&parts, 3), (&parts, 8)] {
            scratch.ok(&format!("run plan.json --out {run} --devices cpu:3 --stop-after {stop}"));
        }
        assert_same_run(&scratch, &parts, &whole, 8);
    }
}

#[test]
fn a_bf16_run_tracks_the_f32_one() {
    let scratch = Scratch::new();
    scratch.build("--set width=32 --set dropout=0.1 --set train.steps=60");
    scratch.ok("run plan.json --out f32 --devices cpu");
    let exact = scratch.metric("f32", "loss");
    assert!(exact[59] < 0.8 * exact[0], "{exact:?}");
    for (run, how) in [
        ("tuned", "cpu"),
        ("portable", "cpu --kernels portable"),
        ("ranks", "cpu:2 --set parallel.shard=full"),
    ] {
        scratch
            .ok(&format!("run plan.json --out {run} --set train.precision=bf16 --devices {how}"));
        let rounded = scratch.metric(run, "loss");
        assert_close(&rounded, &exact, 5e-3);
        assert!(
            rounded.iter().zip(&exact).any(|(a, b)| (a - b).abs() > 1e-5 * b),
            "{run} does not round"
        );
    }
}

/// A norm's scale starts at 1, where bf16 cannot take a step of less than 1/256.
#[test]
fn master_weights_keep_steps_that_bf16_would_lose() {
    let scratch = Scratch::new();
    scratch.build("--set optimizer.lr=1e-5 --set train.precision=bf16");
    scratch.ok("run plan.json --out run --devices cpu");
    let scale: Vec<f32> =
        saved(&scratch, "run", "model")["decoder.final_norm.weight"].to_vec1().unwrap();
    assert!(scale.iter().all(|x| *x != 1.0 && (x - 1.0).abs() < 1e-3), "{scale:?}");
}
