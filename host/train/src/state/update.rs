//! The gradient's norm and the update, on the numbers that this rank owns.

use candle_core::{DType, Result, Tensor};
use recipec_ops::{Collective, Op};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema;

use super::State;
use super::bucket::{Bucket, Sharding, part};
use super::layout::overlap;
use crate::optimizer::{self, ParameterShard, Step};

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
        settings: &schema::Optimizer,
        step_for: impl Fn(&ParameterSpec) -> Step,
    ) -> Result<()> {
        let backend = &self.engine.backend;
        for (number, bucket) in self.buckets.iter().enumerate() {
            let Some(rule) = bucket.layout.kind.rule() else { continue };
            let optimizer = optimizer::of(rule, settings);
            let shards = shards(bucket)?;
            shards
                .iter()
                .try_for_each(|(spec, shard)| optimizer.prepare(backend, shard, step_for(spec)))?;

            let whole = bucket.whole.grad.as_ref().filter(|_| optimizer.needs_whole_gradient());
            whole.map_or(Ok(()), |whole| self.gather_gradient(bucket, whole))?;
            shards
                .iter()
                .try_for_each(|(spec, shard)| optimizer.update(backend, shard, step_for(spec)))?;
            whole.map_or(Ok(()), |whole| backend.kernels(Op::Copy).zero(whole))?;
            self.engine.team.progress();
            self.traffic().publish(&self.engine, bucket, number)?;
        }
        Ok(())
    }

    fn gather_gradient(&self, bucket: &Bucket, whole: &Tensor) -> Result<()> {
        match (bucket.sharding, &bucket.own.grad) {
            (Sharding::Replicated, _) => return Ok(()),
            (Sharding::Streamed, Some(own)) => {
                self.engine.backend.kernels(Op::Copy).set_rows(whole, bucket.range.start, own)?
            }
            _ => {}
        }
        self.engine.wait(self.engine.start(Collective::AllGather, whole)?)
    }
}

/// This rank's part of each trained parameter in the bucket.
fn shards(bucket: &Bucket) -> Result<Vec<(&ParameterSpec, ParameterShard)>> {
    let Bucket { saved, own, whole, range, .. } = bucket;
    let ([(_, weights), state @ ..], Some(grad), Some(whole_grad)) =
        (&saved[..], &own.grad, &whole.grad)
    else {
        return Ok(Vec::new());
    };
    let mut shards = Vec::new();
    for (spec, member) in &bucket.layout.members {
        let Some(both) = overlap(member, range) else { continue };
        let within = both.start - range.start..both.end - range.start;
        let shard = ParameterShard {
            first: both.start - member.start,
            weight: part(weights, &within)?,
            grad: part(grad, &within)?,
            whole_grad: part(whole_grad, member)?.reshape(&*spec.shape)?,
            state: state
                .iter()
                .map(|(saved, tensor)| part(tensor, &saved.range_of(&within)))
                .collect::<Result<_>>()?,
            rounded: Some(part(&own.weights, &within)?).filter(|copy| copy.dtype() != DType::F32),
        };
        shards.push((spec, shard));
    }
    Ok(shards)
}
