//! Where the time of a run's steps went, on the first rank.

use std::collections::BTreeMap;

use recipec_ops::Timings;
use serde::Serialize;

const WAITING: &str = "waiting for data";
const OTHER: &str = "other";

#[derive(Clone, Debug, Serialize)]
pub struct ProfileRow {
    pub name: &'static str,
    pub calls: u64,
    pub seconds: f64,
}

#[derive(Default)]
pub(crate) struct Profile {
    pub timings: Timings,
    totals: BTreeMap<&'static str, (u64, f64)>,
}

impl Profile {
    /// Forgets what validation and saving have computed since the last step.
    pub fn begin_step(&self) {
        self.timings.take();
    }

    pub fn end_step(&mut self, seconds: f64, waited: f64) {
        let mut step = self.timings.take();
        step.insert(WAITING, (1, waited));
        let known: f64 = step.values().map(|(_, seconds)| seconds).sum();
        step.insert(OTHER, (1, (seconds - known).max(0.0)));
        for (name, (calls, seconds)) in step {
            let total = self.totals.entry(name).or_default();
            *total = (total.0 + calls, total.1 + seconds);
        }
    }

    /// The longest first.
    pub fn rows(&self) -> Vec<ProfileRow> {
        let row = |(&name, &(calls, seconds))| ProfileRow { name, calls, seconds };
        let mut rows = Vec::from_iter(self.totals.iter().map(row));
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        rows
    }
}
