//! The names inside a run folder and a checkpoint.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use recipec_plan::Result;

use crate::files::{self, IoContext, Lease};

pub const CHECKPOINTS: &str = "checkpoints";
pub const METRICS: &str = "metrics.jsonl";
pub const PLAN: &str = "plan.json";
pub const REPORT: &str = "report.html";
pub const SAMPLES: &str = "samples.json";
pub const TENSORBOARD: &str = "tensorboard";
/// A checkpoint that holds a file of this name is never removed.
const KEEP: &str = "keep";
pub const STATE: &str = "state.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const MOMENTS: &str = "optimizer.safetensors";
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
            || [WEIGHTS, MOMENTS, PLAN, STATE].contains(&name)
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
