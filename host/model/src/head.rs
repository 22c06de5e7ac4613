//! The head, as an objective sees it. Its logits exist only a chunk of rows at a time.

use candle_core::{Result, Tensor};
use recipec_ops::{Factors, LossShape, Parameter, Tape, Var};

/// The end of a forward pass. It has a row for each supervised token, sample after sample.
pub struct Head<'a> {
    pub(crate) tape: Tape<'a>,
    pub(crate) input: Var,
    pub(crate) weight: &'a Parameter,
    pub(crate) labels: &'a [u32],
    pub(crate) softcap: Option<f32>,
}

impl Head<'_> {
    /// Minus the log-probability of each row's label, in f32 and still on the device.
    pub fn losses(&self) -> Result<Tensor> {
        let shape =
            LossShape { labels: self.labels, softcap: self.softcap, smoothing: 0.0, weights: None };
        self.tape.losses(&self.input, self.weight, &shape)
    }

    /// The same, with the labels smoothed. It also adds the gradient of their weighted sum to the
    /// parameters' buffers.
    pub fn backward(self, weights: Factors, smoothing: f32) -> Result<Tensor> {
        let shape = LossShape {
            labels: self.labels,
            softcap: self.softcap,
            smoothing,
            weights: Some(weights),
        };
        self.tape.finish_with_loss(self.input, self.weight, &shape)
    }
}
