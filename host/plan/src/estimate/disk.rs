//! The room that a run's checkpoints take.

use serde::Serialize;

use crate::parameters;
use crate::schema::{Checkpoint, Model};

/// In bytes, without the small files.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Disk {
    pub weights: u64,
    pub moments: u64,
}

impl Disk {
    pub fn of(model: &Model) -> Self {
        let mut disk = Self { weights: 0, moments: 0 };
        for spec in parameters::list(model).iter().filter(|spec| spec.is_saved(model)) {
            let bytes = spec.elements().saturating_mul(4);
            disk.weights = disk.weights.saturating_add(bytes);
            disk.moments =
                disk.moments.saturating_add(bytes.saturating_mul(2 * u64::from(spec.is_trained)));
        }
        disk
    }

    pub fn checkpoint(self) -> f64 {
        self.weights as f64 + self.moments as f64
    }

    /// The most checkpoints that exist at once, in a folder that has `present` of them and goes on
    /// from step `done` to `last`. An old one goes only once the new one is whole. Saves by the
    /// clock cannot be foreseen, and are not counted.
    pub fn most_at_once(settings: &Checkpoint, present: u64, [done, last]: [u64; 2]) -> u64 {
        let before_last = last.saturating_sub(1).max(done);
        let saves = 1 + settings.every.map_or(0, |every| before_last / every - done / every);
        let bound =
            settings.keep.map_or(u64::MAX, |keep| (keep as u64).max(present).saturating_add(1));
        (present + saves).min(bound)
    }
}
