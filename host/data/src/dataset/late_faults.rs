//! Bad conversations that a sampled scan passed over, and that turn up in use.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use recipec_plan::{Code, Problem, Problems, Result};

use super::Dataset;

#[derive(Default)]
pub(crate) struct LateFaults(Mutex<Met>);

#[derive(Default)]
struct Met {
    places: BTreeSet<Option<String>>,
    untold: Vec<Problem>,
}

impl Dataset {
    /// Whether some records were not tried, so that a sample may be left out when it is loaded.
    pub fn is_sampled(&self) -> bool {
        self.late_faults.is_some()
    }

    /// Nothing, if the record is bad and that was not known.
    pub(crate) fn tolerating<T>(&self, loaded: Result<T>) -> Option<Result<T>> {
        let is_bad =
            |problems: &Problems| problems.iter().all(|p| p.code == Code::BadSample.name());
        match (loaded, &self.late_faults) {
            (Err(problems), Some(LateFaults(met))) if is_bad(&problems) => {
                let mut met = met.lock().unwrap_or_else(PoisonError::into_inner);
                for mut problem in problems {
                    if met.places.insert(problem.at.clone()) {
                        problem.message += " (it gets no weight)";
                        met.untold.push(problem.into_warning());
                    }
                }
                None
            }
            (loaded, _) => Some(loaded),
        }
    }

    pub fn forget_late_faults(&self) {
        if let Some(LateFaults(met)) = &self.late_faults {
            *met.lock().unwrap_or_else(PoisonError::into_inner) = Met::default();
        }
    }

    /// A warning for each that is new since the last call.
    pub fn take_late_faults(&self) -> Vec<Problem> {
        let untold = |LateFaults(met): &LateFaults| {
            std::mem::take(&mut met.lock().unwrap_or_else(PoisonError::into_inner).untold)
        };
        self.late_faults.as_ref().map(untold).unwrap_or_default()
    }
}
