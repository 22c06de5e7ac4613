//! Predicting each supervised token.

use recipec_data::Sample;
use recipec_ops::Factors;
use recipec_plan::{Plan, Result};

use super::{LOSS, Loss, Objective, Term};

pub(crate) struct CrossEntropy {
    /// Of the labels, in training.
    smoothing: f32,
}

impl CrossEntropy {
    pub fn of(plan: &Plan) -> Self {
        Self { smoothing: plan.train.label_smoothing as f32 }
    }
}

impl Objective for CrossEntropy {
    fn terms(&self) -> &'static [&'static str] {
        &[LOSS]
    }

    fn loss<'a>(&'a self, _: &'a [Sample], token_weight: f32) -> Result<Result<Loss<'a>>> {
        Ok(Ok(Box::new(move |head| {
            let losses = head.backward(Factors::Same(token_weight), self.smoothing, None)?;
            Ok(vec![(LOSS, Term::Each(losses.cross_entropy))])
        })))
    }
}
