//! Settings files in YAML, and the one that a run keeps.

use crate::support::{SMALL, Scratch, parse};
use crate::training::assert_same_run;

const FILE: &str = "# Small.
recipe: gpt
inputs:
  data: [../corpus.txt]
layers: 1
width: 16
heads: 2
seq_len: 16
train:
  steps: 3
  global_batch: 4
  rampup: {start: 2, increment: 2, samples: 4}
optimizer.lr: 3e-4
optimizer:
  betas: [0.8, 0.9]
  schedule.kind: linear
data:
  split: 90,10
";
const FLAGS: &str = r#"gpt --input data=corpus.txt --set layers=1 --set width=16 --set heads=2 --set seq_len=16
    --set train.steps=3 --set train.global_batch=4 --set train.rampup.start=2 --set train.rampup.increment=2
    --set train.rampup.samples=4 --set optimizer.lr=0.0003 --set optimizer.betas=0.8,0.9
    --set optimizer.schedule.kind=linear --set data.split=90,10"#;

#[test]
fn a_file_gives_the_plan_of_its_flags_however_it_is_saved() {
    let scratch = Scratch::new();
    scratch.ok(&format!("build {FLAGS} -o flags.json"));
    assert_eq!(scratch.json("flags.json")["train"]["rampup"]["start"], 2);
    let utf16 = format!("\u{feff}{FILE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}---\n{FILE}").replace('\n', "\r\n");
    for bytes in [FILE.into(), windows.into_bytes(), utf16] {
        scratch.write("jobs/small.yaml", bytes);
        scratch.ok("build jobs/small.yaml");
        assert_eq!(scratch.read("plan.json"), scratch.read("flags.json"));
    }
    assert_eq!(parse(scratch.ok("explain jobs/small.yaml --json").stdout)["total_steps"], 3);
}

#[test]
fn flags_override_a_file() {
    let scratch = Scratch::new();
    scratch.write("jobs/small.yaml", FILE.replace("../corpus.txt", "gone.txt"));
    scratch.ok("build jobs/small.yaml --input data=corpus.txt --set train.epochs=1 --set layers=2");
    let plan = scratch.json("plan.json");
    assert_eq!(plan["inputs"]["data"].as_array().unwrap().len(), 1);
    assert!(plan["train"]["steps"].is_null());
    assert_eq!(plan["model"]["decoder"]["blocks"]["layers"], 2);
}

#[test]
fn errors_point_to_their_line() {
    let scratch = Scratch::new();
    for (old, new, expected) in [
        ("layers: 1", "layer: 1", ["small.yaml:5", "did you mean `layers`"]),
        ("  steps: 3", "  steps: many", ["small.yaml:10", "steps: many"]),
        ("schedule.kind", "schedule.knid", ["small.yaml:16", "optimizer.schedule.kind"]),
        ("width: 16", "width: 15", ["small.yaml:6", "not divisible"]),
        ("corpus.txt", "corpse.txt", ["small.yaml:4", "corpus.txt"]),
        ("  data: [", "  text: [", ["small.yaml:4", "no input `text`"]),
        ("  betas: [0.8, 0.9]", "  lr: 1", ["small.yaml:13", "is set already"]),
        ("  global_batch: 4", "  epochs: 4", ["small.yaml:11", "`train.steps` is set already"]),
        ("heads: 2", "\theads: 2", ["small.yaml:7", "not valid YAML"]),
        ("heads: 2", "model: gpt2", ["small.yaml:7", "inputs:"]),
        ("recipe: gpt", "base_model: gpt2", ["names no `recipe`", "recipec import"]),
    ] {
        scratch.write("jobs/small.yaml", FILE.replace(old, new));
        scratch.fails("build jobs/small.yaml", &expected);
    }
    scratch.write("jobs/small.yaml", FILE);
    scratch.fails("build jobs/small.yaml --set width=15", &["--set width=15"]);
}

#[test]
fn a_run_keeps_the_settings_that_repeat_it() {
    let scratch = Scratch::new();
    scratch.ok(&format!("run {FLAGS} --out runs/flags"));
    scratch.ok("run runs/flags/settings.yaml --out again");
    assert_same_run(&scratch, "again", "runs/flags", 3);

    scratch.ok(&format!("build gpt {SMALL} --set optimizer.weight_decay=0.3"));
    scratch.ok("run plan.json --set train.steps=2 --out planned");
    scratch.ok("run planned/settings.yaml --out replanned");
    assert_same_run(&scratch, "replanned", "planned", 2);

    scratch.write("planned/settings.yaml", "edited");
    scratch.ok("run planned --set train.steps=3");
    assert_eq!(scratch.read("planned/settings.yaml"), b"edited");
}
