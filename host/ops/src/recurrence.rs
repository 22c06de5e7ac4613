//! What a gated linear recurrence is given.
//!
//! With Δ = softplus(step + dt_bias), each token decays its head's state S by exp(−exp(a_log) Δ), adds
//! key × (β error)ᵀ to it, and reads Sᵀ query. In Mamba-2, β is Δ and the error is the value. In the
//! delta rule, β is the strength's sigmoid, and the error is the value less Sᵀ key.

use std::ops::Range;

use candle_core::Result;
use recipec_graph::RecurrenceSettings;

/// As gradients, the two parameters have a row for each token, which is still to be summed.
#[derive(Clone, Debug)]
pub struct RecurrenceInputs<T> {
    pub queries: T,
    pub keys: T,
    pub values: T,
    pub steps: T,
    /// For the delta rule.
    pub strengths: Option<T>,
    pub a_log: T,
    pub dt_bias: T,
}

impl<T> RecurrenceInputs<T> {
    pub(crate) fn try_map<'a, U>(
        &'a self,
        convert: impl Fn(&'a T) -> Result<U>,
    ) -> Result<RecurrenceInputs<U>> {
        Ok(RecurrenceInputs {
            queries: convert(&self.queries)?,
            keys: convert(&self.keys)?,
            values: convert(&self.values)?,
            steps: convert(&self.steps)?,
            strengths: self.strengths.as_ref().map(&convert).transpose()?,
            a_log: convert(&self.a_log)?,
            dt_bias: convert(&self.dt_bias)?,
        })
    }

    /// Those that are activations, in the order of the fields.
    pub(crate) fn activations(self) -> impl Iterator<Item = T> {
        [self.queries, self.keys, self.values, self.steps].into_iter().chain(self.strengths)
    }
}

#[derive(Clone, Debug)]
pub struct RecurrenceShape {
    pub settings: RecurrenceSettings,
    /// They cover the rows in order, and each has a state of its own.
    pub sequences: Vec<Range<usize>>,
}

impl RecurrenceShape {
    /// Of a state that is carried from call to call: each head's is transposed, and in f32.
    pub fn state_dims(&self) -> (usize, usize) {
        (self.settings.heads * self.settings.value_dim, self.settings.key_dim)
    }

    pub(crate) fn heads_per_key(&self) -> usize {
        self.settings.heads / self.settings.key_heads
    }
}

/// Cuts `rows` into runs of at most `size`.
pub(crate) fn chunks(rows: Range<usize>, size: usize) -> Vec<Range<usize>> {
    rows.clone().step_by(size).map(|start| start..rows.end.min(start + size)).collect()
}
