//! Whether a job fits its devices, and which settings would make it.

use super::{Execution, Job, Memory};
use crate::schema::Shard;
use crate::wording::byte_size;
use crate::{Code, Problem};

/// Leaves room for the estimate's error and for fragmentation.
const COMFORTABLE_SHARE: f64 = 0.85;
const MOST_DEVICES_SUGGESTED: usize = 1024;

impl Job<'_> {
    /// Settles `shard` for devices with `available` bytes each.
    pub fn settled(self, available: f64) -> Self {
        let is_comfortable = |job: Self| job.memory().peak <= COMFORTABLE_SHARE * available;
        self.sharded(match self.execution.shard {
            _ if self.execution.ranks == 1 => Shard::None,
            Shard::Auto if is_comfortable(self.sharded(Shard::Optimizer)) => Shard::Optimizer,
            Shard::Auto => Shard::Full,
            chosen => chosen,
        })
    }

    /// The error for a job that needs more than `available` bytes on each device.
    pub fn misfit(self, available: f64) -> Option<Problem> {
        let Memory { weights, gradients, optimizer, activations, peak, .. } = self.memory();
        (peak > available).then(|| {
            let message = format!(
                "training needs about {}, and a device has {}\n\
                 weights, gradients and optimizer state take {}, and activations {}",
                byte_size(peak),
                byte_size(available),
                byte_size(weights + gradients + optimizer),
                byte_size(activations)
            );
            let hint = match self.nearest_that_fits(available) {
                Some(job) => format!(
                    "it needs about {} with `{}`",
                    byte_size(job.memory().peak),
                    job.settings_against(&self).join(" ")
                ),
                None => {
                    "no micro-batch, sharding or recomputation is enough: shorten the samples, \
                         train adapters with `lora_rank`, or choose a smaller model"
                        .to_owned()
                }
            };
            Problem::error(Code::OutOfMemory, message).hint(hint)
        })
    }

    /// Tries the changes in the order of what they cost: a smaller micro-batch, more sharding,
    /// recomputation, and last more devices.
    fn nearest_that_fits(self, available: f64) -> Option<Self> {
        let own = self.execution.ranks;
        let more = (own + 1..=MOST_DEVICES_SUGGESTED).filter(|count| count.is_power_of_two());
        let counts = [own].into_iter().chain(more);
        counts.map(|ranks| self.on_ranks(ranks)).find_map(|job| {
            let has_choice = job.execution.ranks > 1 && job.execution.shard != Shard::Auto;
            let leanest = if has_choice { job.sharded(Shard::Full) } else { job };
            let [recomputing, both] = [job, leanest].map(|job| Self { recompute: true, ..job });
            [job, leanest, recomputing, both].into_iter().find_map(|job| job.shrunk_to(available))
        })
    }

    /// With the largest micro-batch that fits and divides a device's share of the batch.
    fn shrunk_to(self, available: f64) -> Option<Self> {
        if (Self { micro_batch: 1, ..self }).memory().peak > available {
            return None;
        }
        let share = self.global_batch.div_ceil(self.execution.ranks);
        let sizes: Vec<_> =
            (1..=self.samples_at_once()).filter(|&size| share.is_multiple_of(size)).collect();
        let with = |&micro_batch: &usize| Self { micro_batch, ..self };
        let fitting = sizes.partition_point(|size| with(size).memory().peak <= available);
        sizes[..fitting].last().map(with)
    }

    fn settings_against(&self, old: &Self) -> Vec<String> {
        let Execution { ranks, shard, .. } = self.execution;
        let even_batch = self.global_batch.next_multiple_of(ranks);
        let has_more = ranks != old.execution.ranks;
        [
            (has_more, format!("parallel.devices={ranks}")),
            (
                has_more && even_batch != old.global_batch,
                format!("train.global_batch={even_batch}"),
            ),
            (shard != old.execution.shard, "parallel.shard=full".to_owned()),
            (
                self.micro_batch != old.micro_batch,
                format!("train.micro_batch={}", self.micro_batch),
            ),
            (self.recompute != old.recompute, "train.recompute=true".to_owned()),
        ]
        .into_iter()
        .filter(|(has_changed, _)| *has_changed)
        .map(|(_, setting)| format!("--set {setting}"))
        .collect()
    }
}
