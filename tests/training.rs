//! `run`: exact resume, execution settings, and stopping safely.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::{Scratch, assert_close};

#[track_caller]
pub fn assert_same_run(scratch: &Scratch, ours: &str, theirs: &str, step: u64) {
    for file in ["model.safetensors", "optimizer.safetensors"] {
        let [a, b] = [ours, theirs]
            .map(|run| scratch.read(&format!("{run}/checkpoints/step-{step}/{file}")));
        assert!(a == b, "{file} differs");
    }
    for field in ["step", "loss", "grad_norm", "lr", "tokens", "val_loss"] {
        assert_eq!(scratch.metric(ours, field), scratch.metric(theirs, field), "{field}");
    }
}

#[test]
fn a_resumed_run_is_bit_identical_with_dropout_on() {
    for (style, kernels) in [("gpt2", "tuned"), ("llama", "tuned"), ("gpt2", "portable")] {
        let scratch = Scratch::new();
        // 40 steps pass the end of the first epoch.
        scratch.build(&format!(
            "--set style={style} --set dropout=0.2 --set train.steps=40 --set eval.every=7"
        ));
        scratch.ok(&format!("run plan.json --out whole --kernels {kernels}"));
        for stop in ["--stop-after 3", "--stop-after 35", ""] {
            scratch.ok(&format!("run plan.json --out parts --kernels {kernels} {stop}"));
        }
        assert_same_run(&scratch, "parts", "whole", 40);
        assert_eq!(scratch.metric("parts", "val_loss").len(), 6);
        assert!(scratch.ok("run parts").stdout.starts_with("already finished at step 40"));
    }
}

#[test]
fn execution_settings_change_losses_only_by_rounding() {
    let scratch = Scratch::new();
    scratch.build("--set dropout=0.2 --set train.label_smoothing=0.1");
    scratch.ok("run plan.json --out usual");
    let settings =
        ["--set train.micro_batch=1", "--set train.micro_batch=4", "--set train.recompute=true"];
    for (run, setting) in (0..).zip(settings.iter().chain(&["--kernels portable"])) {
        scratch.ok(&format!("run plan.json --out {run} {setting}"));
        for field in ["loss", "grad_norm", "val_loss"] {
            assert_close(
                &scratch.metric(&run.to_string(), field),
                &scratch.metric("usual", field),
                1e-5,
            );
        }
    }
}

#[test]
fn settings_of_the_mathematics_take_effect() {
    let scratch = Scratch::new();
    let groups = r#"optimizer.groups=[{"parameters":"decoder.embedding","lr_scale":0.5}]"#;
    let settings = [
        "dropout=0",
        "dropout=0.2",
        "train.seed=1",
        "train.label_smoothing=0.1",
        "bias=false",
        groups,
    ];
    let mut seen = Vec::new();
    for (run, setting) in (0..).zip(settings) {
        scratch.build(&format!("--set {setting}"));
        scratch.ok(&format!("run plan.json --out {run}"));
        let losses = scratch.metric(&run.to_string(), "loss");
        assert!(losses[7] < losses[0] && !seen.contains(&losses), "{setting}: {losses:?}");
        seen.push(losses);
    }
}

#[test]
fn added_steps_follow_the_schedule_of_the_new_length() {
    let scratch = Scratch::new();
    scratch.build("--set optimizer.lr=0.01 --set checkpoint.every=3 --set checkpoint.keep=2");
    scratch.ok("run plan.json --out long --set train.steps=40");
    scratch.ok("run plan.json --out run");
    scratch.ok("run run --set train.steps=40 --stop-after 20");
    scratch.ok("run run");
    assert_eq!(scratch.metric("run", "lr")[8..], scratch.metric("long", "lr")[8..]);
    assert_eq!(scratch.list("run/checkpoints"), ["step-39", "step-40"]);

    scratch.ok("run plan.json --out short --set train.steps=40 --stop-after 5");
    assert!(scratch.ok("run short --set train.steps=9").stderr.contains("note[kept-schedule]"));
    assert_eq!(scratch.metric("short", "lr"), scratch.metric("long", "lr")[..9]);
}

#[test]
fn a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint() {
    let scratch = Scratch::new();
    scratch.build("--set checkpoint.every=2 --set checkpoint.keep=1");
    scratch.start_diverging();
    scratch.fails("run plan.json --out run", &["error[non-finite]", "run/checkpoints/step-2"]);
    assert_eq!(scratch.list("run/checkpoints"), ["step-2"]);
    scratch.ok("run plan.json --out run --stop-after 2");
    assert!(scratch.metric("run", "loss").len() == scratch.metric("run", "step").len());
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    let scratch = Scratch::new();
    scratch.build("--set checkpoint.every=2");
    scratch.ok("run plan.json --out whole");
    scratch.ok("run plan.json --out parts --stop-after 4");
    let mut weights = scratch.read("parts/checkpoints/step-4/model.safetensors");
    *weights.last_mut().unwrap() ^= 1;
    scratch.write("parts/checkpoints/step-4/model.safetensors", weights);
    scratch.write("parts/checkpoints/.recipec-tmp-killed/model.safetensors", "half");
    assert!(scratch.ok("run plan.json --out parts").stderr.contains("warning[bad-checkpoint]"));
    assert_same_run(&scratch, "parts", "whole", 8);
    assert_eq!(
        scratch.list("parts/checkpoints"),
        ["damaged-1-step-4", "step-4", "step-6", "step-8"]
    );
}

#[test]
fn a_running_folder_is_locked_until_its_process_dies() {
    let scratch = Scratch::new();
    scratch.build("--set train.steps=100000000");
    let mut child = scratch
        .command("run plan.json --out run")
        .stderr(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("step 1/")));
    let second = scratch.run("run plan.json --out run --stop-after 1");
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(second.stderr.contains("another process is training here"));
    scratch.ok("run plan.json --out run --stop-after 1");
}
