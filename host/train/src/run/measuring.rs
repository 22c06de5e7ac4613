//! The held-out measurements that a step is due.

use recipec_data::HeldOut;
use recipec_plan::Result;
use recipec_report::record_held_out;

use super::Run;
use crate::checkpoint::Checkpoint;
use crate::objective::{LOSS, Metrics};
use crate::position::Position;
use crate::saved::checkpoint_path;

/// Of validation, and of the test split.
type Measured = [Metrics; 2];

impl Run<'_> {
    /// The inner error is that some rank had no samples or no memory. The position then says that
    /// the measurement is still to be made.
    pub(super) fn measure_what_is_due(&mut self) -> Result<Result<Measured>> {
        let before = self.position;
        let losses = self.held_out_losses()?;
        self.position = match losses {
            Ok(_) => Position { is_unmeasured: false, ..self.position },
            Err(_) => Position { is_unmeasured: true, ..before },
        };
        Ok(losses)
    }

    /// Where a run is about to start from pretrained weights. It has no part in choosing the best.
    pub(super) fn initial_val_loss(&self) -> Result<Result<Option<f64>>> {
        let plan = &self.prepared.plan;
        if self.position.step > 0 || plan.model.pretrained.is_empty() {
            return Ok(Ok(None));
        }
        let dataset = &self.prepared.dataset;
        let metrics = self.trainer.measure(dataset, HeldOut::Validation, plan.eval.max_samples)?;
        Ok(metrics.map(|metrics| metrics.get(LOSS).copied().filter(|loss| loss.is_finite())))
    }

    fn held_out_losses(&mut self) -> Result<Result<Measured>> {
        let settings = &self.prepared.plan.eval;
        let step = self.position.step;
        let mut validation = Metrics::new();
        if settings.every.is_some_and(|every| step.is_multiple_of(every))
            || step == self.total_steps
        {
            validation = match self.measure(HeldOut::Validation, settings.max_samples)? {
                Ok(metrics) => metrics,
                Err(shortage) => return Ok(Err(shortage)),
            };
            let samples =
                self.prepared.dataset.measured_samples(HeldOut::Validation, settings.max_samples);
            validation.get(LOSS).inspect(|&&loss| self.position.enter_measurement(loss, samples));
        }
        let test = if self.is_complete() {
            self.measure(HeldOut::Test, None)?
        } else {
            Ok(Metrics::new())
        };
        Ok(test.map(|test| [validation, test]))
    }

    fn measure(&self, part: HeldOut, limit: Option<u64>) -> Result<Result<Metrics>> {
        let metrics = self.trainer.measure(&self.prepared.dataset, part, limit)?;
        let fault = format!("the held-out loss after step {} is not finite", self.position.step);
        self.require_finite(
            metrics.iter().flat_map(Metrics::values).all(|value| value.is_finite()),
            &fault,
        )
        .map(|()| metrics)
    }

    /// Makes the measurement that the run had to stop before.
    pub(super) fn catch_up_on_measuring(&mut self) -> Result<()> {
        if !self.position.is_unmeasured {
            return Ok(());
        }
        let losses = self.measure_what_is_due()??;
        let step = self.position.step;
        self.folder.iter().try_for_each(|folder| {
            record_held_out(folder.path(), step, losses.clone())?;
            Checkpoint::restate(&checkpoint_path(folder.path(), step), self.position)
        })
    }
}
