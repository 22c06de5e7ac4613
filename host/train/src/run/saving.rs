//! Saving, on the way and when the run cannot go on.

use std::path::PathBuf;

use recipec_plan::{Problems, Result};
use recipec_report::Journal;

use super::Run;
use crate::run_folder::RunFolder;
use crate::saved::checkpoint_path;
use crate::snapshot;

impl Run<'_> {
    /// For messages.
    pub(super) fn checkpoint_name(&self, step: u64) -> PathBuf {
        checkpoint_path(
            &self.folder.as_ref().map_or(self.options.out.into(), RunFolder::name),
            step,
        )
    }

    pub(super) fn save(&mut self, journal: &Option<Journal>) -> Result<()> {
        journal.iter().try_for_each(Journal::sync)?;
        let step = self.position.step;
        let fault = format!("the weights overflowed in step {step}");
        self.require_finite(self.trainer.weights_are_finite()?, &fault)?;
        self.folder.iter().try_for_each(RunFolder::require_present)?;

        // The other ranks only send their shares.
        let places =
            self.folder.as_ref().map(|it| [it.path().into(), it.base_of_paths(self.prepared)]);
        let [path, base] =
            places.unwrap_or_default().map(|run: PathBuf| checkpoint_path(&run, step));
        snapshot::save([&path, &base], self.prepared, &self.trainer.model, self.position)?;
        self.saved_step = step;
        self.observer.saved(&self.checkpoint_name(step));
        self.folder.iter().try_for_each(|folder| folder.after_saving(self.prepared, &self.position))
    }

    /// For what all ranks know, and leaves the last step sound. Only the first rank fails, because
    /// another's failure would end it while it writes.
    pub(super) fn save_and_fail<T>(
        &mut self,
        journal: &Option<Journal>,
        why: Problems,
    ) -> Result<Option<T>> {
        if self.position.step > self.saved_step {
            self.save(journal)?;
        }
        if self.team.is_first() { Err(why) } else { Ok(None) }
    }
}
