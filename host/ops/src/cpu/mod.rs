//! The tuned CPU form of every op. This file lends tensors to the kernels, which take slices.

mod activation;
mod attention;
mod blocks;
mod convolution;
mod isa;
mod linear;
mod loss;
mod matmul;
mod nf4_weights;
mod norm;
mod number;
mod optimizer;
mod pointwise;
mod recurrence;
mod rope;
mod rows;
mod simd;
mod storage;
mod zeros;

use candle_core::{DType, Device, Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings, nf4};

pub use self::isa::{ISA_VARIABLE, Isa};
pub use self::matmul::FEW_ROWS;
use self::matmul::{Store, Threads, matmul};
use self::norm::Norm;
use self::number::{Number, bf16, with_number};
use self::rows::{add_column_sums, add_partial_sums, convert_all};
use self::storage::{like, matrix, matrix_mut, produce, read, update};
pub use self::storage::{release, restore};
use crate::rounded::Rounded;
use crate::{
    AdamState, AdamStep, Attended, AttentionGradients, AttentionShape, ByteAdamState, Dropout,
    Factors, HeadLosses, Kernels, LossShape, RecurrenceInputs, RecurrenceShape, Rotation,
};

/// With the type of the activations.
pub struct TunedCpu(pub DType);

/// Rare ops have kernels in f32 alone.
fn widened(x: &Tensor) -> Option<Rounded<TunedCpu>> {
    (x.dtype() == DType::BF16).then_some(Rounded(TunedCpu(DType::F32)))
}

fn converted<To: Number, From: Number>(x: &Tensor) -> Result<Tensor> {
    let numbers = read::<From>(x)?;
    like::<To>(x, |out| convert_all(out, &numbers))
}

fn norm_of<T: Number>(
    scale: &Tensor,
    bias: Option<&Tensor>,
    settings: NormSettings,
) -> Result<Norm> {
    Ok(Norm::new::<T>(&read(scale)?, bias.map(read).transpose()?.as_deref(), settings))
}

/// Two new tensors shaped like `x`.
fn two_like<T: Number>(x: &Tensor, kernel: impl FnOnce([&mut [T]; 2])) -> Result<[Tensor; 2]> {
    let mut second = x.clone();
    let first =
        produce(x.shape(), |first| like(x, |out| kernel([first, out])).map(|it| second = it))?;
    Ok([first, second])
}

impl Kernels for TunedCpu {
    fn input(&self, numbers: Vec<f32>, shape: (usize, usize), device: &Device) -> Result<Tensor> {
        self.cast(&Tensor::from_vec(numbers, shape, device)?, self.0)
    }

    fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        match (x.dtype(), dtype) {
            (DType::F32, DType::BF16) => converted::<bf16, f32>(x),
            (DType::BF16, DType::F32) => converted::<f32, bf16>(x),
            _ => x.to_dtype(dtype),
        }
    }

    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        with_number!(T of x => linear::product::<T>(x, (weight, true), bias, None))
    }

    fn linear_onto(&self, x: &Tensor, weight: &Tensor, onto: Tensor) -> Result<Tensor> {
        with_number!(T of x => linear::product::<T>(x, (weight, true), None, Some(onto)))
    }

    fn linear_input_grad(
        &self,
        dy: &Tensor,
        weight: &Tensor,
        onto: Option<Tensor>,
    ) -> Result<Tensor> {
        with_number!(T of dy => linear::product::<T>(dy, (weight, false), None, onto))
    }

    fn linear_weight_grad(&self, dy: &Tensor, x: &Tensor, grad: &Tensor) -> Result<()> {
        with_number!(T of x => linear::add_weight_grad::<T>(dy, x, grad))
    }

    fn bias_grad(&self, dy: &Tensor, grad: &Tensor) -> Result<()> {
        with_number!(T of dy => {
            let dy = read::<T>(dy)?;
            update(grad, |grad| add_column_sums(grad, &dy))
        })
    }

    fn norm(
        &self,
        x: &Tensor,
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<Tensor> {
        with_number!(T of x => {
            let (input, norm) = (read::<T>(x)?, norm_of::<T>(scale, bias, norm)?);
            like(x, |out| norm.forward(out, &input))
        })
    }

    fn add_norm(
        &self,
        [a, b]: [&Tensor; 2],
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<[Tensor; 2]> {
        with_number!(T of a => {
            let (left, right, norm) = (read::<T>(a)?, read(b)?, norm_of::<T>(scale, bias, norm)?);
            two_like(a, |outputs| norm.forward_of_sum(outputs, [&left, &right]))
        })
    }

    fn norm_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        scale: &Tensor,
        norm: NormSettings,
        residual: Option<&Tensor>,
        grad: Option<&Tensor>,
    ) -> Result<Tensor> {
        with_number!(T of x => produce::<T>(x.shape(), |dx| {
            let (residual, norm) = (residual.map(read).transpose()?, norm_of::<T>(scale, None, norm)?);
            let sums = norm.backward(dx, [&read(dy)?, &read(x)?], residual.as_deref());
            grad.map_or(Ok(()), |grad| update(grad, |grad| add_partial_sums(grad, &sums)))
        }))
    }

    fn activation(
        &self,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<Tensor> {
        with_number!(T of x => {
            let (input, factor) = (read::<T>(x)?, factor.map(read::<T>).transpose()?);
            like(x, |out| activation::forward(out, &input, factor.as_deref(), kind))
        })
    }

    fn activation_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<(Tensor, Option<Tensor>)> {
        with_number!(T of x => {
            let (dy, input) = (read::<T>(dy)?, read(x)?);
            let Some(factor) = factor.map(read).transpose()? else {
                return Ok((like(x, |dx| activation::backward(dx, &dy, &input, kind))?, None));
            };
            let [dx, dfactor] = two_like(x, |[dx, dfactor]| {
                activation::backward_gated(dx, dfactor, [&dy, &input, &factor], kind)
            })?;
            Ok((dx, Some(dfactor)))
        })
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        with_number!(T of a => pointwise::add::<T>(a, b))
    }

    fn clamp(&self, x: &Tensor, dy: Option<&Tensor>, bounds: [f32; 2]) -> Result<Tensor> {
        if let Some(kernels) = widened(x) {
            return kernels.clamp(x, dy, bounds);
        }
        let (input, dy) = (read(x)?, dy.map(read).transpose()?);
        like(x, |out| activation::clamp(out, &input, dy.as_deref(), bounds))
    }

    fn scale_rows(&self, x: &Tensor, factors: Factors) -> Result<Tensor> {
        with_number!(T of x => pointwise::scale_rows::<T>(x, factors))
    }

    fn dot_rows(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        with_number!(T of a => pointwise::dot_rows::<T>(a, b))
    }

    fn dropout(&self, x: &Tensor, dropout: &Dropout) -> Result<Tensor> {
        with_number!(T of x => pointwise::dropout::<T>(x, dropout))
    }

    fn gather_rows(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        with_number!(Stored of table => match self.0 {
            DType::BF16 => pointwise::gather_rows::<bf16, Stored>(table, rows),
            _ => pointwise::gather_rows::<f32, Stored>(table, rows),
        })
    }

    fn gather_rows_grad(&self, dy: &Tensor, rows: &[u32], grad: &Tensor) -> Result<()> {
        with_number!(T of dy => pointwise::scatter_rows::<T>(dy, rows, grad))
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, reverse: bool) -> Result<Tensor> {
        with_number!(T of x => {
            let (input, width) = (read::<T>(x)?, x.dim(1)?);
            let direction = if reverse { -1.0 } else { 1.0 };
            like(x, |out| rope::rotate(out, &input, width, rotation, direction))
        })
    }

    fn attention(&self, qkv: [&Tensor; 3], shape: &AttentionShape) -> Result<Attended> {
        let output = with_number!(T of qkv[0] => attention::forward::<T>(qkv, shape))?;
        Ok(Attended { output, saved: Vec::new() })
    }

    fn attention_backward(
        &self,
        dy: &Tensor,
        qkv: [&Tensor; 3],
        _saved: &[Tensor],
        shape: &AttentionShape,
    ) -> Result<AttentionGradients> {
        with_number!(T of dy => attention::backward::<T>(dy, qkv, shape))
    }

    fn convolve(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        positions: &[u32],
    ) -> Result<Tensor> {
        if let Some(kernels) = widened(x) {
            return kernels.convolve(x, weight, bias, positions);
        }
        let (input, taps) = (read(x)?, weight.t()?.to_vec2()?);
        let bias = bias.map(read).transpose()?;
        like(x, |out| convolution::forward(out, &input, &taps, bias.as_deref(), positions))
    }

    fn convolve_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        positions: &[u32],
        grad: Option<&Tensor>,
    ) -> Result<Tensor> {
        if let Some(kernels) = widened(x) {
            return kernels.convolve_backward(dy, x, weight, positions, grad);
        }
        let (dy, taps) = (read(dy)?, weight.t()?.to_vec2()?);
        if let Some(grad) = grad {
            let x = read(x)?;
            update(grad, |grad| {
                convolution::add_weight_grad(grad, &dy, &x, taps.len(), positions)
            })?;
        }
        like(x, |dx| convolution::backward(dx, &dy, &taps, positions))
    }

    fn recurrence(
        &self,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
        state: Option<&Tensor>,
    ) -> Result<Tensor> {
        if let Some(kernels) = widened(&inputs.values) {
            return kernels.recurrence(inputs, shape, state);
        }
        recurrence::forward(inputs, shape, state)
    }

    fn recurrence_backward(
        &self,
        dy: &Tensor,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
    ) -> Result<RecurrenceInputs<Tensor>> {
        if let Some(kernels) = widened(dy) {
            return kernels.recurrence_backward(dy, inputs, shape);
        }
        recurrence::backward(dy, inputs, shape)
    }

    fn head_loss(
        &self,
        x: &Tensor,
        weight: &Tensor,
        shape: &LossShape,
        grad: Option<&Tensor>,
    ) -> Result<HeadLosses> {
        with_number!(T of x => with_number!(Weight of weight => {
            loss::head_loss::<T, Weight>(x, weight, shape, grad)
        }))
    }

    fn squared_norm(&self, tensors: &[&Tensor]) -> Result<f64> {
        tensors.iter().map(|x| Ok(optimizer::squared_norm(&read(x)?))).sum()
    }

    fn adamw(&self, state: AdamState, step: &AdamStep) -> Result<()> {
        optimizer::adamw(state, step)
    }

    fn adamw_8bit(&self, state: ByteAdamState, step: &AdamStep, first: usize) -> Result<()> {
        optimizer::adamw_8bit(state, step, first)?;
        let weight = read::<f32>(state.weight)?;
        state.rounded.map_or(Ok(()), |copy| update::<bf16>(copy, |copy| convert_all(copy, &weight)))
    }

    fn mix(&self, target: &Tensor, own: f32, other: &Tensor, factor: f32) -> Result<()> {
        let other = read(other)?;
        update(target, |target| optimizer::mix(target, own, &other, factor))
    }

    fn multiply(&self, factors: [&Tensor; 2], are_transposed: [bool; 2]) -> Result<Tensor> {
        let numbers = [read::<f32>(factors[0])?, read(factors[1])?];
        let factor = |side: usize| {
            let plain = matrix(&numbers[side], factors[side].dim(1)?);
            plain.map(|plain| if are_transposed[side] { plain.reversed_axes() } else { plain })
        };
        let (a, b) = (factor(0)?, factor(1)?);
        produce::<f32>((a.nrows(), b.ncols()), |out| {
            matmul(matrix_mut(out, b.ncols())?, a, b, Store::Overwrite, Threads::All);
            Ok(())
        })
    }

    fn unit_norm(&self, x: &Tensor, least: f32) -> Result<Tensor> {
        let norm = self.squared_norm(&[x])?.sqrt() as f32;
        self.scale_rows(x, Factors::Same(norm.max(least).recip()))
    }

    fn dequantize(&self, words: &Tensor, layout: nf4::Layout) -> Result<Tensor> {
        match self.0 {
            DType::BF16 => nf4_weights::dequantize::<bf16>(words, layout),
            _ => nf4_weights::dequantize::<f32>(words, layout),
        }
    }
}
