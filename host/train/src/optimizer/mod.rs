//! The rules by which a gradient changes a weight. What each keeps between steps is declared in
//! `recipec_plan::optimizer_state`.

mod adamw;

use candle_core::{Result, Tensor};
use recipec_ops::Backend;
use recipec_plan::schema::{self, OptimizerKind};

use self::adamw::AdamW;

/// One rank's part of one parameter, as flat tensors.
pub(crate) struct ParameterShard {
    /// In f32.
    pub weight: Tensor,
    pub grad: Tensor,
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
    /// Updates the weight, its state and its rounded copy in place, and zeroes the gradient.
    fn update(&self, backend: &Backend, shard: &ParameterShard, step: Step) -> Result<()>;
}

pub(crate) fn of(settings: &schema::Optimizer) -> Box<dyn Optimizer> {
    match settings.kind {
        OptimizerKind::Adamw => Box::new(AdamW { betas: settings.betas, eps: settings.eps }),
    }
}
