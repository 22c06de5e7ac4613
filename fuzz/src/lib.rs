//! Each target takes any bytes, must not panic, and says whether they were accepted. The files in
//! `inputs/TARGET` seed the fuzzer: `good-*` must be accepted, and the others once crashed it.

use std::fs;
use std::path::PathBuf;

use recipec_data::probes;
use recipec_plan::estimate::{Disk, Flops, Job, Load};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::rate::{RateCurve, samples_in, total_steps};
use recipec_plan::{Problems, json, lower};
use recipec_sdk::testing::Bench;
use serde_json::{Value, json};

pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 5] = [
    ("plan", plan),
    ("set", set),
    ("megatron", megatron),
    ("energon", energon),
    ("tokenizer", tokenizer),
];

/// Divides an input into its two files.
const DIVIDER: &[u8] = b"\n===\n";

fn plan(input: &[u8]) -> bool {
    let mut problems = Problems::default();
    json::parse(&String::from_utf8_lossy(input), "plan", &mut problems)
        .is_some_and(|document| is_valid(document, problems))
}

/// A setting on each line.
fn set(input: &[u8]) -> bool {
    let settings: Vec<Setting> =
        String::from_utf8_lossy(input).lines().flat_map(str::parse).collect();
    let mut document =
        serde_json::from_str(include_str!("../inputs/plan/good-text")).expect("it is JSON");
    let mut problems = Problems::default();
    let properties = json!({
        "layers": { "type": ["integer", "null"], "minimum": 1 },
        "freeze": { "type": "array", "items": { "type": "string" } },
        "prefix": { "type": "string" },
    });
    overrides::parameters(
        &settings,
        &json!({ "type": "object", "properties": properties }),
        &mut problems,
    );
    overrides::apply(&settings, &mut document, &mut problems);
    is_valid(document, problems)
}

/// A valid plan must also read back the same, and bear all the arithmetic that is done on one.
fn is_valid(document: Value, mut problems: Problems) -> bool {
    let Some(plan) =
        recipec_plan::from_json(document, &mut problems).filter(|_| !problems.has_errors())
    else {
        return false;
    };
    let text = plan.to_text();
    let again = json::parse(&text, "plan", &mut problems)
        .and_then(|json| recipec_plan::from_json(json, &mut problems));
    assert!(again.as_ref() == Some(&plan) && !problems.has_errors(), "{problems}");
    let steps = total_steps(&plan.train, 1000);
    assert!(
        samples_in(&plan.train, steps) >= steps
            && RateCurve::new(&plan.optimizer, steps).at(steps).is_finite()
    );
    let load = |samples: usize| Load::of_text(plan.data.seq_len as u64).times(samples as u64);
    let graph = lower(&plan.model);
    let job = Job::new(&graph, (&plan.train, &plan.optimizer, &plan.parallel), true, &load);
    let costs = [
        job.memory().peak,
        Flops::of(&graph).for_sample(load(1)),
        Disk::of(&plan.model, &plan.optimizer).checkpoint(),
    ];
    assert!(costs.iter().all(|cost| cost.is_finite() && *cost > 0.0), "{costs:?}");
    true
}

/// Writes an input's two halves under these names, in a folder that the thread keeps.
fn written(input: &[u8], names: [&str; 2]) -> PathBuf {
    thread_local! {
        static FOLDER: tempfile::TempDir = tempfile::tempdir().expect("there is a temporary folder");
    }
    let end = input.windows(DIVIDER.len()).position(|bytes| bytes == DIVIDER);
    let halves = end.map_or([input, &[]], |end| [&input[..end], &input[end + DIVIDER.len()..]]);
    let folder = FOLDER.with(|folder| folder.path().to_owned());
    for (path, bytes) in names.map(|name| folder.join(name)).iter().zip(halves) {
        fs::create_dir_all(recipec_store::files::parent(path))
            .and_then(|()| fs::write(path, bytes))
            .expect("it can be written");
    }
    folder
}

fn megatron(input: &[u8]) -> bool {
    probes::read_token_file(&written(input, ["corpus.idx", "corpus.bin"]).join("corpus")).is_ok()
}

fn energon(input: &[u8]) -> bool {
    probes::read_energon_metadata(&written(input, [".nv-meta/split.yaml", ".nv-meta/dataset.yaml"]))
        .is_ok()
}

/// SentencePiece's and YouTokenToMe's models, and `tokenizer.json`.
fn tokenizer(input: &[u8]) -> bool {
    let name = if input.starts_with(b"{") { "tokenizer.json" } else { "tokenizer.model" };
    Bench::new()
        .file("tokenizer", name, input)
        .describe(recipec_plugin_hf_tokenizer::describe, json!({}))
        .is_ok()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use recipec_store::files::{children, name_of};

    #[test]
    fn seeds_are_accepted_and_what_once_crashed_no_longer_does() {
        for (name, target) in super::TARGETS {
            for path in
                children(&Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name)).unwrap()
            {
                let is_accepted = target(&std::fs::read(&path).unwrap());
                assert!(is_accepted || !name_of(&path).starts_with("good-"), "{}", path.display());
            }
        }
    }
}
