//! What a backend provides to route and run experts without the host knowing the choices.
//!
//! A *slot* is a row's choice of an expert. Slots are sorted by expert, and then by row.

use candle_core::{Result, Tensor};
use recipec_graph::nf4;
use recipec_plan::random::Key;
use recipec_plan::schema::Experts;

use crate::{Dropout, Stack};

/// One block's choices, on the device.
pub struct Routed {
    pub spec: Experts,
    pub logits: Tensor,
    /// For each row and expert, in f32.
    pub scores: Tensor,
    pub probabilities: Tensor,
    /// For each row and choice: its expert, its weight and its slot.
    pub experts: Tensor,
    pub weights: Tensor,
    pub slots: Tensor,
    /// For each slot.
    pub rows: Tensor,
    /// Each expert's first slot, and the end of the last.
    pub starts: Tensor,
}

/// The gradient of a probability is its sequence's factor times that sequence's selections of the expert.
#[derive(Clone, Copy)]
pub struct BalanceSlopes<'a> {
    /// A sum of `tally`'s results.
    pub tallies: &'a Tensor,
    pub factors: &'a [f32],
    /// For each row.
    pub sequences: &'a [u32],
}

pub trait GroupedKernels: Sync {
    /// `logits` go on with any learned scales.
    fn route(&self, logits: &Tensor, spec: Experts, choice_bias: &[f32]) -> Result<Routed>;
    /// The gradient of the logits.
    fn route_backward(
        &self,
        routed: &Routed,
        dweights: &Tensor,
        balance: Option<BalanceSlopes>,
    ) -> Result<Tensor>;
    /// One row, with each sequence's and expert's sums of selections and of probabilities. `starts`
    /// has each sequence's first row, and the end of the last.
    fn tally(&self, routed: &Routed, starts: &[u32]) -> Result<Tensor>;
    /// A row of `x` for each slot.
    fn dispatch(&self, x: &Tensor, routed: &Routed) -> Result<Tensor>;
    /// For each row, the sum of its slots.
    fn combine(&self, sorted: &Tensor, routed: &Routed, is_weighted: bool) -> Result<Tensor>;
    /// The gradients of `sorted` and of the weights.
    fn combine_backward(
        &self,
        dy: &Tensor,
        sorted: &Tensor,
        routed: &Routed,
    ) -> Result<[Tensor; 2]>;
    /// Each expert's slots get the masks of its own site, in place of the `dropout`'s.
    fn grouped_dropout(
        &self,
        x: &Tensor,
        dropout: &Dropout,
        sites: &[Key],
        routed: &Routed,
    ) -> Result<Tensor>;
    fn grouped_dequantize(&self, words: &Stack, layout: nf4::Layout) -> Result<Stack>;
    /// `onto` is added to the result.
    fn grouped_linear(
        &self,
        x: &Tensor,
        weights: &Stack,
        biases: Option<&Stack>,
        onto: Option<&Tensor>,
        routed: &Routed,
    ) -> Result<Tensor>;
    fn grouped_input_grad(&self, dy: &Tensor, weights: &Stack, routed: &Routed) -> Result<Tensor>;
    fn grouped_weight_grad(
        &self,
        dy: &Tensor,
        x: &Tensor,
        grads: &Stack,
        routed: &Routed,
    ) -> Result<()>;
    fn grouped_bias_grad(&self, dy: &Tensor, grads: &Stack, routed: &Routed) -> Result<()>;
}
