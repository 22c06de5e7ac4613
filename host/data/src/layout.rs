//! The names inside a run folder and a checkpoint.

use std::path::{Path, PathBuf};

use recipec_plan::Result;

use crate::files;

pub const CHECKPOINTS: &str = "checkpoints";
pub const METRICS: &str = "metrics.jsonl";
pub const PLAN: &str = "plan.json";
pub const REPORT: &str = "report.html";
pub const SAMPLES: &str = "samples.json";
pub const TENSORBOARD: &str = "tensorboard";
/// A checkpoint that holds a file of this name is never removed.
pub const KEEP: &str = "keep";
pub const STATE: &str = "state.json";
pub const WEIGHTS: &str = "model.safetensors";
/// What a checkpoint's weights are loaded from.
pub const CHECKPOINT_FILES: [&str; 3] = [WEIGHTS, PLAN, STATE];

pub fn is_checkpoint(folder: &Path) -> bool {
    [STATE, PLAN].iter().all(|name| folder.join(name).is_file())
}

pub fn is_run(folder: &Path) -> bool {
    folder.join(PLAN).is_file() && folder.join(CHECKPOINTS).is_dir()
}

pub fn is_kept(checkpoint: &Path) -> bool {
    checkpoint.join(KEEP).exists()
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
