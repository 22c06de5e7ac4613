//! AdamW, as PyTorch defines it.

use candle_core::Result;
use recipec_ops::{AdamState, AdamStep, Backend, ByteAdamState, Op};

use super::{Optimizer, ParameterShard, Step};

pub(super) struct AdamW {
    pub betas: [f64; 2],
    pub eps: f64,
}

/// With each moment in a byte.
pub(super) struct AdamW8bit(pub AdamW);

impl AdamW {
    fn step(&self, Step { number, lr, weight_decay, gradient_scale }: Step) -> AdamStep {
        AdamStep {
            step: number,
            lr,
            betas: self.betas,
            eps: self.eps,
            weight_decay,
            gradient_scale,
        }
    }
}

impl Optimizer for AdamW {
    fn update(&self, backend: &Backend, shard: &ParameterShard, step: Step) -> Result<()> {
        let state = AdamState {
            weight: &shard.weight,
            grad: &shard.grad,
            first_moment: &shard.state[0],
            second_moment: &shard.state[1],
            rounded: shard.rounded.as_ref(),
        };
        backend.kernels(Op::Optimizer).adamw(state, &self.step(step))
    }
}

impl Optimizer for AdamW8bit {
    fn update(&self, backend: &Backend, shard: &ParameterShard, step: Step) -> Result<()> {
        let state = ByteAdamState {
            weight: &shard.weight,
            grad: &shard.grad,
            codes: [&shard.state[0], &shard.state[1]],
            scales: [&shard.state[2], &shard.state[3]],
            rounded: shard.rounded.as_ref(),
        };
        backend.kernels(Op::Optimizer).adamw_8bit(state, &self.0.step(step), shard.first)
    }
}
