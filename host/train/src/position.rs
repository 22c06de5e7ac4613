//! How far a run has come. With the seed, it fixes all that comes next.

use recipec_plan::rate::RateCurve;
use recipec_plan::schema::Eval;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Position {
    /// Optimizer steps done.
    pub step: u64,
    pub samples: u64,
    pub tokens: u64,
    pub schedule: RateCurve,
    pub best: Option<Best>,
    /// Whether the run had to stop before it could measure this step's held-out losses.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unmeasured: bool,
}

/// The lowest validation loss so far.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Best {
    pub step: u64,
    pub val_loss: f64,
    /// Those that it was measured on.
    pub samples: u64,
    pub measurements_since: u64,
}

impl Position {
    pub fn start(schedule: RateCurve) -> Self {
        Self { step: 0, samples: 0, tokens: 0, schedule, best: None, is_unmeasured: false }
    }

    pub fn enter_measurement(&mut self, val_loss: f64, samples: u64) {
        match &mut self.best {
            Some(best) if best.val_loss <= val_loss => best.measurements_since += 1,
            best => {
                *best = Some(Best { step: self.step, val_loss, samples, measurements_since: 0 })
            }
        }
    }

    pub fn is_out_of_patience(&self, settings: &Eval) -> bool {
        self.best
            .zip(settings.patience)
            .is_some_and(|(best, patience)| best.measurements_since >= patience)
    }
}
