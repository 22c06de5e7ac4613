//! The head, as an objective sees it. Its logits exist only a chunk of rows at a time.

use candle_core::{Result, Tensor};
use recipec_ops::{Factors, HeadLosses, LossShape, Parameter, Tape, Teacher, Var};

/// The end of a forward pass. It has a row for each supervised token, sample after sample.
pub struct Head<'a> {
    pub(crate) tape: Tape<'a>,
    pub(crate) input: Var,
    pub(crate) weight: &'a Parameter,
    pub(crate) labels: &'a [u32],
    pub(crate) softcap: Option<f32>,
}

/// Logits that are still to be multiplied out.
pub struct Logits {
    pub x: Tensor,
    pub weight: Tensor,
    pub softcap: Option<f32>,
}

impl Head<'_> {
    pub fn logits(self) -> Logits {
        Logits {
            x: self.input.value().clone(),
            weight: self.weight.value.clone(),
            softcap: self.softcap,
        }
    }

    /// Minus the log-probability of each row's label, in f32 and still on the device.
    pub fn losses(&self) -> Result<Tensor> {
        let shape = LossShape {
            labels: self.labels,
            softcap: self.softcap,
            smoothing: 0.0,
            weights: None,
            teacher: None,
        };
        self.tape.losses(&self.input, self.weight, &shape)
    }

    /// The same, with the labels smoothed, and any teacher's divergence. It also adds the gradient of their weighted sum to the
    /// parameters' buffers.
    pub fn backward(
        self,
        weights: Factors,
        smoothing: f32,
        teacher: Option<Teacher>,
    ) -> Result<HeadLosses> {
        let shape = LossShape {
            labels: self.labels,
            softcap: self.softcap,
            smoothing,
            weights: Some(weights),
            teacher,
        };
        self.tape.finish_with_loss(self.input, self.weight, &shape)
    }
}
