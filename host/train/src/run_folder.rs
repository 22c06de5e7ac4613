//! The folder that a run owns: its plan, its metrics and its checkpoints.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use recipec_data::{Prepared, read_plan};
use recipec_plan::{Code, Plan, Problem, Problems, Result, identity};
use recipec_report::Journal;
use recipec_store::files::{self, IoContext, OpenFolder};
use recipec_store::layout::{self, CHECKPOINTS, DERIVED, METRICS, PLAN, TENSORBOARD, saved_steps};

use crate::position::Position;
use crate::rehearsal::rehearse_saving;

const ANOTHER_FOLDER: &str = "choose another folder with `--out`";
const LOCK: &str = ".lock";

/// If it is renamed, the run goes on in it.
pub(crate) struct RunFolder {
    folder: OpenFolder,
    /// As the user named it, and where that was.
    name: PathBuf,
    first_place: PathBuf,
    /// The system releases it however the process ends.
    _lock: File,
}

fn in_use(place: &Path, message: &str) -> Problem {
    Problem::error(Code::OutputInUse, message).at(place.display()).hint(ANOTHER_FOLDER)
}

/// The run writes into these, and a stranger's folder could have them lead anywhere. Its other
/// files are replaced, which follows no link.
fn refuse_links(run: &Path) -> Result<()> {
    let mut problems = Problems::default();
    for name in [LOCK, METRICS, CHECKPOINTS, TENSORBOARD] {
        let found = run.join(name).symlink_metadata();
        if found.is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            let problem = in_use(
                &run.join(name),
                "this is a link or a device, and a run writes only inside its folder",
            );
            problems.push(problem.hint(
                "remove it, or put what it stands for in its place; `--out` itself may be a link",
            ));
        }
    }
    problems.stop_on_error()
}

impl RunFolder {
    /// Takes a new or empty folder, or one that holds this same run.
    pub fn claim(path: &Path, plan: &Plan) -> Result<Self> {
        if path.exists() && !layout::is_run(path) {
            let is_foreign =
                |name: String| ![PLAN, DERIVED].contains(&&*name) && !name.starts_with('.');
            if !path.is_dir()
                || files::children(path)?.iter().any(|child| is_foreign(files::name_of(child)))
            {
                return Err(in_use(path, "this is neither a run folder nor an empty one").into());
            }
        }
        refuse_links(path)?;
        let folder = fs::create_dir_all(path)
            .and_then(|()| OpenFolder::open(path))
            .or_cannot("write", path)?;
        let lock = files::unlinked().write(true).create(true).open(folder.path().join(LOCK));
        let lock = lock.or_cannot("write", path)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(in_use(path, "another process is training here").into());
            }
            Err(TryLockError::Error(error)) => Err(error).or_cannot("lock", path)?,
            Ok(()) => {}
        }
        if path.join(PLAN).is_file() {
            require_same_run(&read_plan(&path.join(PLAN))?, plan, path)?;
        }
        Ok(Self { folder, name: path.to_owned(), first_place: files::resolved(path)?, _lock: lock })
    }

    /// For reading and writing.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// For messages.
    pub fn name(&self) -> PathBuf {
        self.folder.place().filter(|place| *place != self.first_place).unwrap_or(self.name.clone())
    }

    /// What a plan's paths are relative to. If the inputs have moved too, they have gone along.
    pub fn base_of_paths(&self, prepared: &Prepared) -> PathBuf {
        let place = self.folder.place().filter(|_| prepared.inputs.are_in_place());
        place.unwrap_or(self.first_place.clone())
    }

    pub fn require_present(&self) -> Result<()> {
        let problem =
            Problem::error(Code::Io, "the run's folder has been removed, or moved to another disk");
        let problem = problem.at(self.name.display()).hint("if it has moved, resume the run there");
        self.folder.place().map(drop).ok_or(problem.into())
    }

    /// The problems, with the folder called by its name.
    pub fn explained(&self, problems: Problems) -> Problems {
        let [own, name] = [self.path(), &self.name()].map(|path| path.display().to_string());
        let mut explained = self.require_present().err().unwrap_or_default();
        if !explained.has_errors() {
            explained.extend(problems.into_iter().map(|mut problem| {
                problem.message = problem.message.replace(&own, &name);
                problem.at = problem.at.map(|at| at.replace(&own, &name));
                problem
            }));
        }
        explained
    }

    /// From here on it is known for a run's folder.
    pub fn establish(&self, prepared: &Prepared) -> Result<()> {
        self.write_plan(prepared)?;
        prepared.inputs.keep_checkpoints();
        let checkpoints = self.path().join(CHECKPOINTS);
        fs::create_dir_all(&checkpoints).or_cannot("write", &checkpoints)
    }

    /// Makes the folder ready for the steps after `done`.
    pub fn begin(&self, prepared: &Prepared, done: u64) -> Result<Journal> {
        self.establish(prepared)?;
        let checkpoints = self.path().join(CHECKPOINTS);
        self.remove_temporaries()?;
        // Later checkpoints could not be read. They make way, but are not thrown away.
        for (step, folder) in saved_steps(self.path())?.into_iter().filter(|(step, _)| *step > done)
        {
            let mut names =
                (1..).map(|count| checkpoints.join(format!("damaged-{count}-step-{step}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(&folder, aside).or_cannot("rename", &folder)?;
        }
        rehearse_saving(prepared, self.path())?;
        Journal::resume(self.path(), &self.name, prepared, done)
    }

    fn write_plan(&self, prepared: &Prepared) -> Result<()> {
        let text = prepared.plan_text(&self.base_of_paths(prepared))?;
        files::write_atomically(&self.path().join(PLAN), text.as_bytes())
    }

    pub fn after_saving(&self, prepared: &Prepared, position: &Position) -> Result<()> {
        if self.name() != self.name {
            self.write_plan(prepared)?;
        }
        self.prune(&prepared.plan, position)
    }

    /// For a run with nothing left to do, which may have been killed just after its last save.
    pub fn tidy(&self, plan: &Plan, position: &Position) -> Result<()> {
        self.remove_temporaries()?;
        self.prune(plan, position)?;
        recipec_report::write_report(&self.path().join(layout::REPORT), &[self.name()])
    }

    fn remove_temporaries(&self) -> Result<()> {
        [self.path(), &self.path().join(CHECKPOINTS)]
            .into_iter()
            .try_for_each(files::remove_temporaries)
    }

    /// Removes all but the latest checkpoints, the best and the needed. One beyond `position` is damaged.
    fn prune(&self, plan: &Plan, position: &Position) -> Result<()> {
        let best = position.best.filter(|_| plan.checkpoint.keep_best).map(|best| best.step);
        let sound =
            saved_steps(self.path())?.into_iter().filter(|(step, _)| *step <= position.step);
        let mut old = sound
            .skip(plan.checkpoint.keep.unwrap_or(usize::MAX))
            .filter(|(step, _)| Some(*step) != best);
        old.try_for_each(|(_, folder)| {
            layout::unless_needed(&folder, || files::remove_folder_atomically(&folder))
        })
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
