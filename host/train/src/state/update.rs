//! The gradient's norm and the update, on the numbers that this rank owns.

use candle_core::{DType, Result};
use recipec_ops::Op;
use recipec_plan::parameters::ParameterSpec;

use super::State;
use super::bucket::{Bucket, Sharding, part};
use super::layout::overlap;
use crate::optimizer::{Optimizer, ParameterShard, Step};

impl State {
    /// This rank's share of the gradient's squared norm.
    pub fn gradient_squares(&self) -> Result<f64> {
        let counted = |bucket: &Bucket| {
            let grad = bucket.own.grad.as_ref()?;
            Some(match bucket.sharding {
                Sharding::Replicated => part(grad, &self.engine.team.share_of(bucket.layout.len)),
                Sharding::Split | Sharding::Streamed => Ok(grad.clone()),
            })
        };
        let parts = self.buckets.iter().filter_map(counted).collect::<Result<Vec<_>>>()?;
        self.engine.backend.kernels(Op::Optimizer).squared_norm(&Vec::from_iter(&parts))
    }

    pub fn own_weights_are_finite(&self) -> Result<bool> {
        self.traffic().await_all_weights(&self.engine)?;
        let firsts = self.buckets.iter().filter_map(|bucket| bucket.saved.first());
        let weights: Vec<_> = firsts.map(|(_, weights)| weights).collect();
        self.engine.backend.kernels(Op::Optimizer).squared_norm(&weights).map(f64::is_finite)
    }

    /// Updates the weights and zeroes the gradients.
    pub fn update(
        &self,
        optimizer: &dyn Optimizer,
        step_for: impl Fn(&ParameterSpec) -> Step,
    ) -> Result<()> {
        for (number, bucket) in self.buckets.iter().enumerate() {
            let Bucket { saved, own, range, .. } = bucket;
            let ([(_, weights), state @ ..], Some(grad)) = (&saved[..], &own.grad) else {
                continue;
            };
            for (spec, member) in &bucket.layout.members {
                let Some(both) = overlap(member, range) else { continue };
                let within = both.start - range.start..both.end - range.start;
                let shard = ParameterShard {
                    weight: part(weights, &within)?,
                    grad: part(grad, &within)?,
                    state: state
                        .iter()
                        .map(|(_, tensor)| part(tensor, &within))
                        .collect::<Result<_>>()?,
                    rounded: Some(part(&own.weights, &within)?)
                        .filter(|copy| copy.dtype() != DType::F32),
                };
                optimizer.update(&self.engine.backend, &shard, step_for(spec))?;
            }
            self.traffic().publish(&self.engine, bucket, number)?;
        }
        Ok(())
    }
}
