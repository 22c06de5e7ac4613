//! The names inside a run folder and a checkpoint, and how those are told from a user's files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use recipec_schema::Result;

use crate::files::{self, IoContext, Lease};

pub const CHECKPOINTS: &str = "checkpoints";
/// Beside a plan: the data that its recipe has made.
pub const DERIVED: &str = "derived-data";
pub const METRICS: &str = "metrics.jsonl";
pub const PLAN: &str = "plan.json";
pub const REFERENCE: &str = "reference.json";
pub const REPORT: &str = "report.html";
pub const SAMPLES: &str = "samples.json";
pub const SETTINGS: &str = "settings.yaml";
pub const TENSORBOARD: &str = "tensorboard";
/// A checkpoint that holds a file of this name is never removed.
const KEEP: &str = "keep";
pub const STATE: &str = "state.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const OPTIMIZER: &str = "optimizer.safetensors";
/// What a checkpoint's weights are loaded from.
pub const CHECKPOINT_FILES: [&str; 3] = [WEIGHTS, PLAN, STATE];

pub fn is_checkpoint(folder: &Path) -> bool {
    [STATE, PLAN].iter().all(|name| folder.join(name).is_file())
}

pub fn is_run(folder: &Path) -> bool {
    folder.join(PLAN).is_file() && folder.join(CHECKPOINTS).is_dir()
}

/// Whether it holds anything that its run did not save: the mark, or a user's file.
pub fn is_kept(checkpoint: &Path) -> bool {
    const READING: [&str; 4] =
        ["tokenizer.json", "tokenizer_config.json", "columns.json", "preprocessor_config.json"];
    let is_own = |name: &str| {
        name.starts_with('.')
            || [WEIGHTS, OPTIMIZER, PLAN, STATE].contains(&name)
            || READING.contains(&name.trim_start_matches("source_"))
    };
    !files::children(checkpoint)
        .unwrap_or_default()
        .iter()
        .all(|file| is_own(&files::name_of(file)))
}

/// Marks a checkpoint, if it is not marked yet and may be written to.
pub fn keep(checkpoint: &Path, reason: &str) {
    if is_checkpoint(checkpoint) && !checkpoint.is_symlink() {
        _ = File::create_new(checkpoint.join(KEEP)).and_then(|mut file| {
            writeln!(file, "{reason} Without this file, its run may remove it.")
        });
    }
}

/// While it is held, the checkpoint's run does not remove it.
pub fn lease(checkpoint: &Path) -> Result<Lease> {
    let state = checkpoint.join(STATE);
    Lease::take(&state).or_cannot("read", &state)
}

/// Does `work` unless the checkpoint is kept or being read.
pub fn unless_needed(checkpoint: &Path, work: impl FnOnce() -> Result<()>) -> Result<()> {
    // A build marks it before its lease ends, so the mark is looked for second.
    let unless_kept = || if is_kept(checkpoint) { Ok(()) } else { work() };
    Lease::unless_taken(&checkpoint.join(STATE), unless_kept).unwrap_or(Ok(()))
}

/// Whether a file starts as recipec writes a plan.
pub fn starts_as_plan(file: &Path) -> bool {
    let head = files::read_start(file, 256).unwrap_or_default();
    let head = String::from_iter(String::from_utf8_lossy(&head).split_whitespace());
    head.strip_prefix(r#"{"format":"#).is_some_and(|rest| {
        rest.trim_start_matches(|c: char| c.is_ascii_digit()).starts_with(r#","recipe":{"name":"#)
    })
}

/// A run's checkpoints by step, the latest first.
pub fn saved_steps(run: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let folder = run.join(CHECKPOINTS);
    let children = if folder.is_dir() { files::children(&folder)? } else { Vec::new() };
    let numbered =
        |path: PathBuf| Some((files::name_of(&path).strip_prefix("step-")?.parse().ok()?, path));
    let mut steps: Vec<_> = children.into_iter().filter_map(numbered).collect();
    steps.sort_by(|a, b| b.cmp(a));
    Ok(steps)
}

/// The relative names of the files at any depth, in order, without hidden ones, plans and runs.
/// `enter` may refuse a subfolder.
pub fn names_below(root: &Path, enter: impl Fn(&str) -> Result<()>) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut waiting = vec![root.to_owned()];
    // A link to a parent would lead round in circles.
    let mut visited = BTreeSet::new();
    while let Some(path) = waiting.pop() {
        let name = path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned();
        if !path.is_dir() {
            names.push(name);
        } else if visited.insert(files::resolved(&path)?) {
            enter(&name)?;
            waiting.extend(
                files::children(&path)?.into_iter().rev().filter(|child| !is_passed_over(child)),
            );
        }
    }
    Ok(names)
}

fn is_passed_over(path: &Path) -> bool {
    let name = files::name_of(path);
    name.starts_with('.')
        || name == DERIVED
        || is_run(path)
        || (name.ends_with(".json") && starts_as_plan(path))
}
