//! The folder that a run owns: its plan, its metrics and its checkpoints.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use recipec_data::files::{self, IoContext};
use recipec_data::layout::{self, CHECKPOINTS, PLAN, saved_steps};
use recipec_data::{Prepared, read_plan};
use recipec_plan::{Code, Plan, Problem, Problems, Result, identity};

use crate::checkpoint::Checkpoint;
use crate::metrics::MetricsLog;
use crate::rehearsal::rehearse_saving;

const ANOTHER_FOLDER: &str = "choose another folder with `--out`";

pub(crate) struct RunFolder {
    path: PathBuf,
    /// The system releases it however the process ends.
    _lock: File,
}

impl RunFolder {
    /// Takes a new or empty folder, or one that holds this same run.
    pub fn claim(path: &Path, plan: &Plan) -> Result<Self> {
        let in_use = |message| {
            Problem::error(Code::OutputInUse, message).at(path.display()).hint(ANOTHER_FOLDER)
        };
        if path.exists() && !layout::is_run(path) {
            let is_foreign = |name: String| name != PLAN && !name.starts_with('.');
            if !path.is_dir()
                || files::children(path)?.iter().any(|child| is_foreign(files::name_of(child)))
            {
                return Err(in_use("this is neither a run folder nor an empty one").into());
            }
        }
        let lock = fs::create_dir_all(path).and_then(|()| File::create(path.join(".lock")));
        let lock = lock.or_cannot("write", path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(in_use("another process is training here").into());
            }
            Err(TryLockError::Error(error)) => Err(error).or_cannot("lock", path)?,
            Ok(()) => {}
        }
        if path.join(PLAN).is_file() {
            require_same_run(&read_plan(&path.join(PLAN))?, plan, path)?;
        }
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    /// Makes the folder ready for the steps after `done`.
    pub fn begin(&self, prepared: &Prepared, done: u64) -> Result<MetricsLog> {
        files::write_atomically(&self.path.join(PLAN), prepared.plan_text(&self.path)?.as_bytes())?;
        let checkpoints = self.path.join(CHECKPOINTS);
        fs::create_dir_all(&checkpoints).or_cannot("write", &checkpoints)?;
        files::remove_temporaries(&self.path)?;
        files::remove_temporaries(&checkpoints)?;
        // Later checkpoints could not be read. They make way, but are not thrown away.
        for (step, folder) in saved_steps(&self.path)?.into_iter().filter(|(step, _)| *step > done)
        {
            let mut names =
                (1..).map(|count| checkpoints.join(format!("damaged-{count}-step-{step}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(&folder, aside).or_cannot("rename", &folder)?;
        }
        rehearse_saving(prepared, &self.path)?;
        MetricsLog::resume(self.path.join(layout::METRICS), done)
    }

    /// Removes all but the latest `keep` checkpoints.
    pub fn prune(&self, keep: usize) -> Result<()> {
        saved_steps(&self.path)?
            .iter()
            .skip(keep)
            .try_for_each(|(_, folder)| files::remove_folder_atomically(folder))
    }
}

pub(crate) fn checkpoint_path(run: &Path, step: u64) -> PathBuf {
    run.join(CHECKPOINTS).join(format!("step-{step}"))
}

pub(crate) fn require_same_run(stored: &Plan, plan: &Plan, place: &Path) -> Result<()> {
    let differences = identity::differences(stored, plan);
    if differences.is_empty() {
        return Ok(());
    }
    let message = format!("this folder holds a different run:\n{}", differences.join("\n"));
    let hint = format!("{ANOTHER_FOLDER}, or continue that run from its own plan.json");
    Err(Problem::error(Code::DifferentRun, message).at(place.display()).hint(hint).into())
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
