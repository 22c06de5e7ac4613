//! Muon, as PyTorch defines it with `match_rms_adamw`, so that one rate serves it and AdamW.
//! PyTorch iterates in bf16, which would let rounding set the ranks and the micro-batches apart.

use candle_core::{Result, Tensor};
use recipec_ops::{Backend, Kernels, Op};

use super::{Optimizer, ParameterShard, Step};

const ITERATIONS: usize = 5;
const COEFFICIENTS: [f32; 3] = [3.4445, -4.775, 2.0315];
const LEAST_NORM: f32 = 1e-7;
/// The usual root mean square of AdamW's steps.
const STEP_SIZE: f64 = 0.2;

pub(super) struct Muon {
    pub momentum: f64,
}

/// Newton and Schulz's iteration, which takes the singular values near to 1.
fn orthogonalised(kernels: &dyn Kernels, matrix: &Tensor) -> Result<Tensor> {
    let [a, b, c] = COEFFICIENTS;
    let is_tall = matrix.dim(0)? > matrix.dim(1)?;
    let mut x = kernels.unit_norm(matrix, LEAST_NORM)?;
    for _ in 0..ITERATIONS {
        let gram = kernels.multiply([&x, &x], [is_tall, !is_tall])?;
        let polynomial = kernels.multiply([&gram, &gram], [false; 2])?;
        kernels.mix(&polynomial, c, &gram, b)?;
        let next = kernels
            .multiply(if is_tall { [&x, &polynomial] } else { [&polynomial, &x] }, [false; 2])?;
        kernels.mix(&next, 1.0, &x, a)?;
        x = next;
    }
    Ok(x)
}

impl Optimizer for Muon {
    fn needs_whole_gradient(&self) -> bool {
        true
    }

    /// The gradient becomes Nesterov's direction.
    fn prepare(&self, backend: &Backend, shard: &ParameterShard, step: Step) -> Result<()> {
        let kernels = backend.kernels(Op::Optimizer);
        let (kept, new) =
            (self.momentum as f32, ((1.0 - self.momentum) * step.gradient_scale) as f32);
        kernels.mix(&shard.state[0], kept, &shard.grad, new)?;
        kernels.mix(&shard.grad, new, &shard.state[0], kept)
    }

    fn update(&self, backend: &Backend, shard: &ParameterShard, step: Step) -> Result<()> {
        let [kernels, copying] = [Op::Optimizer, Op::Copy].map(|op| backend.kernels(op));
        let (rows, columns) = shard.whole_grad.dims2()?;
        let direction = orthogonalised(kernels, &shard.whole_grad)?.flatten_all()?;
        let direction = direction.narrow(0, shard.first, shard.weight.elem_count())?;

        let rate = step.lr * STEP_SIZE * (rows.max(columns) as f64).sqrt();
        kernels.mix(
            &shard.weight,
            (1.0 - step.lr * step.weight_decay) as f32,
            &direction,
            -rate as f32,
        )?;
        if let Some(copy) = &shard.rounded {
            copying.set_rows(copy, 0, &copying.cast(&shard.weight, copy.dtype())?)?;
        }
        copying.zero(&shard.grad)
    }
}
