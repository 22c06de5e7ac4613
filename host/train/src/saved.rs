//! Chooses among a run's checkpoints: the latest that is sound, or the best.

use std::path::{Path, PathBuf};

use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::layout::{CHECKPOINTS, saved_steps};

use crate::checkpoint::Checkpoint;

/// The folder of a run's checkpoint with the lowest validation loss.
pub fn best_checkpoint(run: &Path, problems: &mut Problems) -> Result<PathBuf> {
    let missing = |message: String, hint: &str| {
        Err(Problem::error(Code::BadCheckpoint, message).at(run.display()).hint(hint).into())
    };
    let Some(position) = load_latest(run, problems, |checkpoint| Ok(checkpoint.position()))? else {
        return missing(
            "there are no checkpoints to choose from".into(),
            "give `--best` a run folder",
        );
    };
    match position.best.map(|best| (best.step, checkpoint_path(run, best.step))) {
        Some((_, path)) if path.is_dir() => Ok(path),
        Some((step, _)) => missing(
            format!("the best step, {step}, has no checkpoint"),
            "leave `--best` out, or train with `checkpoint.keep_best=true`",
        ),
        None => missing("the run has measured no validation loss".into(), "leave `--best` out"),
    }
}

pub(crate) fn checkpoint_path(run: &Path, step: u64) -> PathBuf {
    run.join(CHECKPOINTS).join(format!("step-{step}"))
}

/// Loads the latest checkpoint of a run that is not damaged, and warns of those that are. If all
/// are damaged, that is an error: starting afresh is the user's decision.
pub(crate) fn load_latest<T>(
    run: &Path,
    problems: &mut Problems,
    load: impl Fn(Checkpoint) -> Result<T>,
) -> Result<Option<T>> {
    let mut failures = Problems::default();
    for (step, folder) in saved_steps(run)? {
        let Some(loaded) = failures.recover(Checkpoint::open(&folder).and_then(&load)) else {
            if folder.symlink_metadata().is_err() {
                // A live run has just replaced it.
                return load_latest(run, problems, load);
            }
            let is_damage =
                |p: &Problem| p.code == Code::BadCheckpoint.name() || p.code == Code::Io.name();
            if failures.iter().all(is_damage) {
                continue;
            }
            break;
        };
        problems.extend(failures.into_iter().map(|problem| {
            problem.into_warning().hint(format!("the checkpoint of step {step} is used instead"))
        }));
        return Ok(Some(loaded));
    }
    failures.require(Some(None))
}
