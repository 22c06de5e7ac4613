//! Predicting each supervised token.

use candle_core::Result;
use recipec_data::Sample;
use recipec_model::Head;
use recipec_ops::Factors;

use super::{LOSS, Objective, Terms};

pub(super) struct CrossEntropy {
    /// Of the labels, in training.
    pub smoothing: f32,
}

impl Objective for CrossEntropy {
    fn metrics(&self) -> &'static [&'static str] {
        &[LOSS]
    }

    fn count(&self, samples: &[Sample]) -> u64 {
        samples.iter().map(|sample| sample.supervised() as u64).sum()
    }

    fn train(&self, head: Head, _: &[Sample], scale: f32) -> Result<Terms> {
        Ok(vec![(LOSS, head.backward(Factors::Same(scale), self.smoothing)?)])
    }

    fn measure(&self, head: Head, _: &[Sample]) -> Result<Terms> {
        Ok(vec![(LOSS, head.losses()?)])
    }
}
