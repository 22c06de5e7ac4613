//! The folder that a run owns: its plan, its metrics and its checkpoints.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use recipec_data::files::{self, IoContext};
use recipec_data::layout::{self, CHECKPOINTS, PLAN, saved_steps};
use recipec_data::{Prepared, read_plan};
use recipec_plan::{Code, Plan, Problem, Result, identity};
use recipec_report::Journal;

use crate::position::Position;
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
    pub fn begin(&self, prepared: &Prepared, done: u64) -> Result<Journal> {
        files::write_atomically(&self.path.join(PLAN), prepared.plan_text(&self.path)?.as_bytes())?;
        prepared.inputs.keep_checkpoints();
        let checkpoints = self.path.join(CHECKPOINTS);
        fs::create_dir_all(&checkpoints).or_cannot("write", &checkpoints)?;
        self.remove_temporaries()?;
        // Later checkpoints could not be read. They make way, but are not thrown away.
        for (step, folder) in saved_steps(&self.path)?.into_iter().filter(|(step, _)| *step > done)
        {
            let mut names =
                (1..).map(|count| checkpoints.join(format!("damaged-{count}-step-{step}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(&folder, aside).or_cannot("rename", &folder)?;
        }
        rehearse_saving(prepared, &self.path)?;
        Journal::resume(&self.path, prepared, done)
    }

    /// For a run with nothing left to do, which may have been killed just after its last save.
    pub fn tidy(&self, plan: &Plan, position: &Position) -> Result<()> {
        self.remove_temporaries()?;
        self.prune(plan, position)?;
        let page = recipec_report::report(&[&self.path])?;
        files::write_atomically(&self.path.join(layout::REPORT), page.as_bytes())
    }

    fn remove_temporaries(&self) -> Result<()> {
        [&self.path, &self.path.join(CHECKPOINTS)]
            .into_iter()
            .try_for_each(|folder| files::remove_temporaries(folder))
    }

    /// Removes all but the latest checkpoints, the best and the marked. One beyond `position` is damaged.
    pub fn prune(&self, plan: &Plan, position: &Position) -> Result<()> {
        let best = position.best.filter(|_| plan.checkpoint.keep_best).map(|best| best.step);
        let sound = saved_steps(&self.path)?.into_iter().filter(|(step, _)| *step <= position.step);
        let mut old = sound
            .skip(plan.checkpoint.keep.unwrap_or(usize::MAX))
            .filter(|(step, folder)| Some(*step) != best && !layout::is_kept(folder));
        old.try_for_each(|(_, folder)| files::remove_folder_atomically(&folder))
    }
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
