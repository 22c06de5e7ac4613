//! The room that a run's checkpoints take.

use serde::Serialize;

use crate::schema::{Model, Optimizer};
use crate::{Plan, lower, optimizer_state};

/// In bytes, without the small files.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Disk {
    pub weights: u64,
    pub optimizer: u64,
}

impl Disk {
    pub fn of(model: &Model, optimizer: &Optimizer) -> Self {
        let mut disk = Self { weights: 0, optimizer: 0 };
        for spec in lower(model).parameters.iter().filter(|spec| spec.is_saved(model)) {
            let bytes = spec.elements().saturating_mul(4);
            let state_bytes = optimizer_state::bytes(optimizer, spec);
            disk.weights = disk.weights.saturating_add(bytes);
            disk.optimizer = disk.optimizer.saturating_add(state_bytes);
        }
        disk
    }

    pub fn checkpoint(self) -> f64 {
        self.weights as f64 + self.optimizer as f64
    }

    /// The most checkpoints that exist at once, in a folder that has `present` of them and goes on
    /// from step `done` to `last`. An old one goes only once the new one is whole. Saves by the
    /// clock cannot be foreseen, and are not counted. If the run `validates`, any measurement may be a best.
    pub fn most_at_once(plan: &Plan, validates: bool, present: u64, [done, last]: [u64; 2]) -> u64 {
        let settings = &plan.checkpoint;
        let before_last = last.saturating_sub(1).max(done);
        let count =
            |every: Option<u64>| every.map_or(0, |every| before_last / every - done / every);
        let keeps_best = validates && settings.keep_best;
        let bests = count(plan.eval.every.filter(|_| keeps_best));
        let saves = 1 + (count(settings.every) + bests).min(before_last - done);
        let kept =
            settings.keep.map_or(u64::MAX, |keep| (keep as u64).saturating_add(keeps_best.into()));
        (present + saves).min(kept.max(present).saturating_add(1))
    }
}
