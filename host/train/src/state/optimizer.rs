//! AdamW with parameter groups, on the numbers that this rank owns.

use candle_core::{DType, Result};
use recipec_ops::{AdamState, AdamStep, Op};
use recipec_plan::schema::Optimizer;

use super::State;
use super::bucket::{Bucket, Spread, part};
use super::layout::overlap;

impl State {
    /// This rank's share of the gradient's squared norm.
    pub fn gradient_squares(&self) -> Result<f64> {
        let counted = |bucket: &Bucket| {
            let grad = bucket.own.grad.as_ref()?;
            Some(match bucket.spread {
                Spread::Replicated => part(grad, &self.engine.team.share_of(bucket.layout.len)),
                Spread::Split | Spread::Streamed => Ok(grad.clone()),
            })
        };
        let parts = self.buckets.iter().filter_map(counted).collect::<Result<Vec<_>>>()?;
        self.engine.backend.kernels(Op::Optimizer).squared_norm(&Vec::from_iter(&parts))
    }

    pub fn own_weights_are_finite(&self) -> Result<bool> {
        self.traffic().await_all_weights(&self.engine)?;
        let optimizers = self.buckets.iter().filter_map(|bucket| bucket.optimizer.as_ref());
        let weights: Vec<_> = optimizers.map(|[weights, ..]| weights).collect();
        self.engine.backend.kernels(Op::Optimizer).squared_norm(&weights).map(f64::is_finite)
    }

    /// Updates the weights and zeroes the gradients.
    pub fn update(
        &self,
        settings: &Optimizer,
        step: u64,
        lr: f64,
        gradient_scale: f64,
    ) -> Result<()> {
        let Optimizer { betas, eps, .. } = *settings;
        let kernels = self.engine.backend.kernels(Op::Optimizer);
        for (number, bucket) in self.buckets.iter().enumerate() {
            let Bucket { optimizer: Some([weights, first, second]), own, range, .. } = bucket
            else {
                continue;
            };
            let Some(grad) = &own.grad else { continue };
            for (spec, member) in &bucket.layout.members {
                let Some(both) = overlap(member, range) else { continue };
                let within = both.start - range.start..both.end - range.start;
                let rounded =
                    Some(part(&own.weights, &within)?).filter(|copy| copy.dtype() != DType::F32);
                let state = AdamState {
                    weight: &part(weights, &within)?,
                    grad: &part(grad, &within)?,
                    first_moment: &part(first, &within)?,
                    second_moment: &part(second, &within)?,
                    rounded: rounded.as_ref(),
                };
                let (lr_scale, weight_decay) = spec.lr_scale_and_decay(settings);
                let lr = lr * lr_scale;
                kernels.adamw(
                    state,
                    &AdamStep { step, lr, betas, eps, weight_decay, gradient_scale },
                )?;
            }
            self.traffic().publish(&self.engine, bucket, number)?;
        }
        Ok(())
    }
}
