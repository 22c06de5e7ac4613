//! What earlier releases built and saved. The files in `tests/released` never change.

use std::process::Command;

use crate::support::{Scratch, assert_close, parse, repository};

const SETTINGS: &str = "--input data=corpus.txt --set layers=1 --set width=8 --set heads=2 --set seq_len=16 \
    --set dropout=0.1 --set train.steps=8 --set train.global_batch=4 --set eval.every=2";

fn add_released(scratch: &Scratch, folder: &str) {
    let files = repository().join(format!("tests/released/{folder}/."));
    assert!(
        Command::new("cp").arg("-R").arg(files).arg(scratch.path("")).status().unwrap().success()
    );
}

pub fn with_release() -> Scratch {
    let scratch = Scratch::new();
    add_released(&scratch, "0.1.0");
    scratch
}

/// `expected` holds the metrics of that release's unbroken runs.
#[track_caller]
fn assert_as_released(scratch: &Scratch, run: &str, recipe: &str) {
    let expected = format!("expected/{recipe}");
    for field in ["step", "loss", "grad_norm", "lr", "tokens", "val_loss"] {
        assert_close(&scratch.metric(run, field), &scratch.metric(&expected, field), 1e-5);
    }
}

#[test]
fn a_released_recipe_and_plugin_build_the_same_run() {
    let scratch = with_release();
    scratch.ok(&format!("build recipe.wasm --plugin bytes=plugin.wasm {SETTINGS} -o new.json"));
    let differences = &parse(scratch.ok("diff gpt.json new.json --json").stdout)["differences"];
    // The built-in plugin that it calls has been rebuilt, and exports `n_ctx`.
    let fields = Vec::from_iter(differences.as_array().unwrap().iter().map(|it| &it["field"]));
    assert_eq!(
        fields,
        ["recipe.plugins.hf-model", "recipe.overridden", "model.export", "data.rules"]
    );
    scratch.ok("run new.json --out new");
    assert_as_released(&scratch, "new", "gpt");
}

#[test]
fn the_command_that_began_a_released_run_resumes_it() {
    let scratch = with_release();
    let line = format!("run recipe.wasm --plugin bytes=plugin.wasm {SETTINGS} --out run");
    assert!(scratch.ok(&line).stderr.contains("resuming after step 4"));
    assert_as_released(&scratch, "run", "gpt");
}

#[test]
fn a_released_plan_of_each_recipe_runs() {
    let scratch = with_release();
    for recipe in ["gpt", "mixtral", "finetune", "llava", "molmo", "tabular", "translate"] {
        scratch.ok(&format!("run {recipe}.json"));
        assert_as_released(&scratch, &format!("runs/{recipe}"), recipe);
    }
}

#[test]
fn a_released_run_opens_and_resumes() {
    let scratch = with_release();
    let loss = parse(scratch.ok("eval run --best --json").stdout)["loss"].as_f64().unwrap();
    assert_close(&[loss], &scratch.metric("expected/gpt", "val_loss")[1..2], 1e-5);
    for line in
        ["explain run", "generate run --max-tokens 3", "export run -o exported", "report run"]
    {
        scratch.ok(line);
    }
    assert!(scratch.ok("run run").stderr.contains("resuming after step 4"));
    assert_as_released(&scratch, "run", "gpt");
}

/// `kto` has 4-bit weights, 8-bit moments and a reference, and `taught` a teacher and Muon.
#[test]
fn released_runs_with_other_objectives_and_optimizers_resume() {
    let scratch = with_release();
    add_released(&scratch, "objectives");
    for run in ["kto", "taught"] {
        assert!(scratch.ok(&format!("run {run}")).stderr.contains("resuming after step 2"));
        assert_as_released(&scratch, run, run);
    }
}

#[test]
fn a_released_plan_with_a_bf16_teacher_runs() {
    let scratch = with_release();
    add_released(&scratch, "teacher_dtype");
    scratch.ok("run teacher_dtype.json --out taught");
    assert_as_released(&scratch, "taught", "teacher_dtype");
    assert_eq!(scratch.json("taught/plan.json")["source_settings"]["teacher_dtype"], "bf16");
}

#[test]
fn a_released_run_from_an_adapter_resumes_and_its_settings_run_again() {
    let scratch = with_release();
    add_released(&scratch, "adapters");
    scratch.ok("run continued/settings.yaml --out again");
    assert_as_released(&scratch, "again", "continued");
    assert!(scratch.ok("run continued").stderr.contains("resuming after step 2"));
    assert_as_released(&scratch, "continued", "continued");
}
