//! What training minimises. An objective sits on the head, which gives the log-probability of each
//! supervised token and takes a weight for each on the way back.
//!
//! With several ranks, all of them make each call together. An inner error is a lack of samples or
//! of memory, after which they are still in step.

mod cross_entropy;
mod distillation;
mod preference;
mod rewards;
mod totals;

use std::ops::Range;

use recipec_data::{HeldOut, Prepared, Sample};
use recipec_model::Head;
use recipec_plan::{Result, schema};
use recipec_store::Environment;

pub(crate) use self::cross_entropy::CrossEntropy;
use self::distillation::Distillation;
pub(crate) use self::preference::{HeldOutScores, Preference};
pub use self::totals::Metrics;
pub(crate) use self::totals::{LOSS, Term, Terms, Totals};
use crate::engine::Engine;
use crate::reference::Reference;
use crate::scoring::Scoring;

/// Adds one micro-batch's gradient.
pub(crate) type Loss<'a> = Box<dyn FnOnce(Head) -> candle_core::Result<Terms> + Send + 'a>;

pub(crate) trait Objective: Send + Sync {
    /// The names of its terms. Each gives a mean over the global batch.
    fn terms(&self) -> &'static [&'static str];

    /// Adds what follows from those means. [`LOSS`] must be there afterwards.
    fn complete(&self, _: &mut Metrics) {}

    /// Is shown a global batch, by its samples' numbers, before any of its micro-batches.
    fn begin_batch(&mut self, _: Scoring, _: Range<u64>) -> Result<Result<()>> {
        Ok(Ok(()))
    }

    /// Before a micro-batch's pass. `token_weight` is one over the batch's supervised tokens.
    fn loss<'a>(&'a self, samples: &'a [Sample], token_weight: f32) -> Result<Result<Loss<'a>>>;

    /// Nothing, if there is nothing to measure.
    fn measure(
        &self,
        scoring: Scoring,
        part: HeldOut,
        limit: Option<u64>,
    ) -> Result<Result<Metrics>> {
        Ok(scoring
            .mean_loss(part, limit)?
            .map(|loss| Metrics::from_iter(loss.map(|loss| (LOSS.to_owned(), loss)))))
    }
}

pub(crate) fn open(
    prepared: &Prepared,
    engine: &Engine,
    reference: Reference,
    environment: Environment,
) -> Result<Box<dyn Objective>> {
    Ok(match &prepared.plan.objective {
        None => Box::new(CrossEntropy::of(&prepared.plan)),
        Some(schema::Objective::Preference(settings)) => {
            Box::new(Preference::new(*settings, reference))
        }
        Some(schema::Objective::Distillation(settings)) => {
            Box::new(Distillation::open(settings, prepared, engine, environment)?)
        }
    })
}
