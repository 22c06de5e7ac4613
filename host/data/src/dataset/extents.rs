//! How large the training samples are, known without loading them.

use recipec_plan::estimate::Load;
use recipec_plan::rate::{round_up, samples_in, total_steps};
use recipec_plan::schema::Train;

use super::{Dataset, Samples};
use crate::Extent;

/// Enough of a run's samples to meet its unluckiest batches.
const SAMPLES_FORESEEN: u64 = 100_000;

impl Dataset {
    /// The samples that a whole run takes.
    pub fn samples_in_run(&self, train: &Train) -> u64 {
        let per_epoch = self.samples_per_epoch();
        let in_whole_batches = samples_in(train, total_steps(train, per_epoch));
        match train.epochs.filter(|_| train.steps.is_none() && self.ends_with_epoch) {
            Some(epochs) => in_whole_batches.min(round_up(epochs * per_epoch as f64).max(1)),
            None => in_whole_batches,
        }
    }

    /// Each size in one epoch, and how many records or windows have it. After a sampled scan, a
    /// record that was not tried stands for one that was.
    pub fn extents(&self) -> Box<dyn Iterator<Item = (Extent, u64)> + '_> {
        match &self.samples {
            Samples::Windows(_) => {
                let window = Extent { load: Load::of_text(self.seq_len as u64), lost: 0 };
                Box::new([(window, self.samples_per_epoch())].into_iter())
            }
            Samples::Records(all, _) => {
                Box::new((0..all.count(0)).map(|place| (all.extent(place), 1)))
            }
        }
    }

    /// For a number of samples, the most that so many in a row of the run send through the model.
    pub fn heaviest(&self, train: &Train) -> impl Fn(usize) -> Load + use<> {
        let per_epoch = self.samples_per_epoch();
        let seq_len = self.seq_len as u64;
        let count = self.samples_in_run(train).min(per_epoch.max(SAMPLES_FORESEEN));
        let loads = match &self.samples {
            Samples::Records(all, order) if per_epoch > 0 => order.loads(&**all, count),
            _ => Vec::new(),
        };
        move |samples| {
            // A batch may be larger than all the samples that were looked at.
            let repeats = samples.div_ceil(loads.len().max(1)) as u64;
            let whole = |batch: &[Load]| batch.iter().copied().sum::<Load>().times(repeats);
            let heaviest = loads.chunks(samples).map(whole).reduce(|a, b| a.zip(b, u64::max));
            heaviest.unwrap_or(Load::of_text(samples as u64 * seq_len))
        }
    }
}
