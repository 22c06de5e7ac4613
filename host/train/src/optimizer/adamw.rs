//! AdamW, as PyTorch defines it.

use candle_core::Result;
use recipec_ops::{AdamState, AdamStep, Backend, Op};

use super::{Optimizer, ParameterShard, Step};

pub(super) struct AdamW {
    pub betas: [f64; 2],
    pub eps: f64,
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
        let step = AdamStep {
            step: step.number,
            lr: step.lr,
            betas: self.betas,
            eps: self.eps,
            weight_decay: step.weight_decay,
            gradient_scale: step.gradient_scale,
        };
        backend.kernels(Op::Optimizer).adamw(state, &step)
    }
}
