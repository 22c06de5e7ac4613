//! The held-out losses that a step is due.

use recipec_data::HeldOut;
use recipec_plan::Result;
use recipec_report::record_losses;

use super::Run;
use crate::checkpoint::Checkpoint;
use crate::position::Position;
use crate::saved::checkpoint_path;

/// Of validation, and of the test split.
type Losses = [Option<f64>; 2];

impl Run<'_> {
    /// The inner error is that some rank had no samples or no memory. The position then says that
    /// the measurement is still to be made.
    pub(super) fn measure_what_is_due(&mut self) -> Result<Result<Losses>> {
        let before = self.position;
        let losses = self.held_out_losses()?;
        self.position = match losses {
            Ok(_) => Position { is_unmeasured: false, ..self.position },
            Err(_) => Position { is_unmeasured: true, ..before },
        };
        Ok(losses)
    }

    fn held_out_losses(&mut self) -> Result<Result<Losses>> {
        let settings = &self.prepared.plan.eval;
        let step = self.position.step;
        let mut val_loss = None;
        if settings.every.is_some_and(|every| step.is_multiple_of(every))
            || step == self.total_steps
        {
            val_loss = match self.measure(HeldOut::Validation, settings.max_samples)? {
                Ok(loss) => loss,
                Err(shortage) => return Ok(Err(shortage)),
            };
            let samples =
                self.prepared.dataset.measured_samples(HeldOut::Validation, settings.max_samples);
            val_loss.inspect(|&loss| self.position.enter_measurement(loss, samples));
        }
        let test_loss =
            if self.is_complete() { self.measure(HeldOut::Test, None)? } else { Ok(None) };
        Ok(test_loss.map(|test_loss| [val_loss, test_loss]))
    }

    fn measure(&self, part: HeldOut, limit: Option<u64>) -> Result<Result<Option<f64>>> {
        let loss = self.trainer.mean_loss(self.prepared, part, limit)?;
        let fault = format!("the held-out loss after step {} is not finite", self.position.step);
        self.require_finite(loss.iter().flatten().all(|loss| loss.is_finite()), &fault)
            .map(|()| loss)
    }

    /// Makes the measurement that the run had to stop before.
    pub(super) fn catch_up_on_measuring(&mut self) -> Result<()> {
        if !self.position.is_unmeasured {
            return Ok(());
        }
        let losses = self.measure_what_is_due()??;
        let step = self.position.step;
        self.folder.iter().try_for_each(|folder| {
            record_losses(folder.path(), step, losses)?;
            Checkpoint::restate(&checkpoint_path(folder.path(), step), self.position)
        })
    }
}
