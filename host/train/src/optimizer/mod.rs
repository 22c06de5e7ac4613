//! The rules by which a gradient changes a weight. What each keeps between steps is declared in
//! `recipec_plan::optimizer_state`.

mod adamw;
mod muon;

use candle_core::{Result, Tensor};
use recipec_ops::Backend;
use recipec_plan::optimizer_state::Rule;
use recipec_plan::schema;

use self::adamw::{AdamW, AdamW8bit};
use self::muon::Muon;

/// One rank's part of one parameter, as flat tensors.
pub(crate) struct ParameterShard {
    /// The place of its first number in the parameter.
    pub first: usize,
    /// In f32.
    pub weight: Tensor,
    pub grad: Tensor,
    /// In the parameter's shape. It holds all ranks' parts only for an optimizer that asks.
    pub whole_grad: Tensor,
    /// In the declared order.
    pub state: Vec<Tensor>,
    /// In bf16, what the network computes with.
    pub rounded: Option<Tensor>,
}

/// With the parameter's group applied.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    /// Counted from 1.
    pub number: u64,
    pub lr: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient first, to clip it.
    pub gradient_scale: f64,
}

pub(crate) trait Optimizer: Send + Sync {
    /// Whether the ranks share their gradients between `prepare` and `update`.
    fn needs_whole_gradient(&self) -> bool {
        false
    }

    fn prepare(&self, _: &Backend, _: &ParameterShard, _: Step) -> Result<()> {
        Ok(())
    }

    /// Updates the weight, its state and its rounded copy in place, and zeroes the gradient.
    fn update(&self, backend: &Backend, shard: &ParameterShard, step: Step) -> Result<()>;
}

pub(crate) fn of(rule: Rule, settings: &schema::Optimizer) -> Box<dyn Optimizer> {
    let adamw = AdamW { betas: settings.betas, eps: settings.eps };
    match rule {
        Rule::AdamW => Box::new(adamw),
        Rule::AdamW8bit => Box::new(AdamW8bit(adamw)),
        Rule::Muon => Box::new(Muon { momentum: settings.momentum.unwrap_or(0.95) }),
    }
}
