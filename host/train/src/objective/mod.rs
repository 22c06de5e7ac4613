//! What training minimises. An objective sits on the head, which gives the log-probability of each
//! supervised token and takes a weight for each on the way back.

mod cross_entropy;

use std::collections::BTreeMap;

use candle_core::{Result, Tensor};
use recipec_data::Sample;
use recipec_model::Head;
use recipec_plan::Plan;

use self::cross_entropy::CrossEntropy;

/// The metric that every objective has, and minimises.
pub(crate) const LOSS: &str = "loss";

/// By a metric's name, numbers that add up to it. They stay on the device until the step ends.
pub(crate) type Terms = Vec<(&'static str, Tensor)>;

pub(crate) trait Objective: Send + Sync {
    /// The names of what it reports, [`LOSS`] among them. Each is a mean over the global batch.
    fn metrics(&self) -> &'static [&'static str];

    /// How much these samples count for in those means.
    fn count(&self, samples: &[Sample]) -> u64;

    /// Adds the gradient of the samples' loss, times `scale`.
    fn train(&self, head: Head, samples: &[Sample], scale: f32) -> Result<Terms>;

    /// For held-out samples.
    fn measure(&self, head: Head, samples: &[Sample]) -> Result<Terms>;
}

pub(crate) fn of(plan: &Plan) -> Box<dyn Objective> {
    Box::new(CrossEntropy { smoothing: plan.train.label_smoothing as f32 })
}

/// An objective's metrics over some samples.
pub(crate) struct Totals {
    pub sums: BTreeMap<&'static str, f64>,
    pub count: f64,
}

impl Totals {
    pub fn new(objective: &dyn Objective) -> Self {
        Self { sums: objective.metrics().iter().map(|&name| (name, 0.0)).collect(), count: 0.0 }
    }

    /// It waits for the device.
    pub fn add(&mut self, terms: &Terms) -> Result<()> {
        for (name, numbers) in terms {
            let Some(sum) = self.sums.get_mut(name) else {
                candle_core::bail!("the objective does not declare `{name}`")
            };
            *sum += numbers.to_vec1::<f32>()?.into_iter().map(f64::from).sum::<f64>();
        }
        Ok(())
    }

    /// All its numbers, in an order that every rank shares.
    pub fn numbers_mut(&mut self) -> impl Iterator<Item = &mut f64> {
        self.sums.values_mut().chain([&mut self.count])
    }

    /// `None` if nothing was counted.
    pub fn mean(&self, name: &str) -> Option<f64> {
        self.sums.get(name).filter(|_| self.count > 0.0).map(|sum| sum / self.count)
    }
}
