//! Every op from plain Candle ops, so that it runs on any device. Clarity comes before speed.
//! It computes in f32; `Rounded` gives it bf16.

mod activation;
mod attention;
mod convolution;
mod loss;
mod recurrence;

use candle_core::{DType, Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings, nf4};
use recipec_plan::schema::NormKind;

use crate::{
    AdamState, AdamStep, Attended, AttentionGradients, AttentionShape, ByteAdamState, Dropout,
    Factors, HeadLosses, Kernels, LossShape, RecurrenceInputs, RecurrenceShape, Rotation,
    byte_moments,
};

pub struct Portable;

fn overwrite(target: &Tensor, value: &Tensor) -> Result<()> {
    target.slice_set(&value.contiguous()?, 0, 0)
}

fn accumulate(grad: &Tensor, part: &Tensor) -> Result<()> {
    overwrite(grad, &(grad + part)?)
}

fn plus(x: Tensor, other: Option<&Tensor>) -> Result<Tensor> {
    other.map_or(Ok(x.clone()), |other| x.broadcast_add(other))
}

fn centred(x: &Tensor, norm: NormSettings) -> Result<Tensor> {
    match norm.kind {
        NormKind::Layer => x.broadcast_sub(&x.mean_keepdim(1)?),
        NormKind::Rms => Ok(x.clone()),
    }
}

/// The rows at unit size, and what each was divided by.
fn normalised(x: &Tensor, norm: NormSettings) -> Result<(Tensor, Tensor)> {
    let centred = centred(x, norm)?;
    let deviation = (centred.sqr()?.mean_keepdim(1)? + norm.eps)?.sqrt()?;
    Ok((centred.broadcast_div(&deviation)?, deviation))
}

impl Kernels for Portable {
    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        plus(x.matmul(&weight.t()?)?, bias)
    }

    fn linear_input_grad(
        &self,
        dy: &Tensor,
        weight: &Tensor,
        onto: Option<Tensor>,
    ) -> Result<Tensor> {
        plus(dy.matmul(weight)?, onto.as_ref())
    }

    fn linear_weight_grad(&self, dy: &Tensor, x: &Tensor, grad: &Tensor) -> Result<()> {
        accumulate(grad, &dy.t()?.matmul(x)?)
    }

    fn bias_grad(&self, dy: &Tensor, grad: &Tensor) -> Result<()> {
        accumulate(grad, &dy.sum(0)?)
    }

    fn norm(
        &self,
        x: &Tensor,
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<Tensor> {
        plus(normalised(x, norm)?.0.broadcast_mul(&(scale + f64::from(norm.offset))?)?, bias)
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
        let (unit, deviation) = normalised(x, norm)?;
        if let Some(grad) = grad {
            accumulate(grad, &(dy * &unit)?.sum(0)?)?;
        }
        let dunit = dy.broadcast_mul(&(scale + f64::from(norm.offset))?)?;
        let along = unit.broadcast_mul(&(&dunit * &unit)?.mean_keepdim(1)?)?;
        plus((centred(&dunit, norm)? - along)?.broadcast_div(&deviation)?, residual)
    }

    fn activation(
        &self,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<Tensor> {
        let (value, _) = activation::curve(x, kind)?;
        let factor = factor.map(|factor| activation::factor(factor, kind)).transpose()?;
        factor.map_or(Ok(value.clone()), |(factor, _)| value * factor)
    }

    fn activation_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (value, slope) = activation::curve(x, kind)?;
        let dx = (dy * slope)?;
        match factor.map(|factor| activation::factor(factor, kind)).transpose()? {
            Some((factor, slope)) => Ok(((dx * factor)?, Some(((dy * value)? * slope)?))),
            None => Ok((dx, None)),
        }
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        a + b
    }

    fn clamp(&self, x: &Tensor, dy: Option<&Tensor>, [min, max]: [f32; 2]) -> Result<Tensor> {
        let clamped = x.clamp(min, max)?;
        dy.map_or(Ok(clamped.clone()), |dy| clamped.eq(x)?.where_cond(dy, &dy.zeros_like()?))
    }

    fn scale_rows(&self, x: &Tensor, factors: Factors) -> Result<Tensor> {
        match factors {
            Factors::Same(factor) => x * f64::from(factor),
            Factors::EachRow(factors) => {
                x.broadcast_mul(&Tensor::new(factors, x.device())?.unsqueeze(1)?)
            }
        }
    }

    fn dot_rows(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        (a * b)?.sum(1)
    }

    fn dropout(&self, x: &Tensor, dropout: &Dropout) -> Result<Tensor> {
        let (rows, columns) = x.dims2()?;
        let masks = (0..rows).map(|row| dropout.mask(row, 0));
        let factors = masks.flat_map(|mask| (0..columns).map(move |column| mask.factor(column)));
        x * Tensor::from_vec(factors.collect(), x.shape(), x.device())?
    }

    fn gather_rows(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        table.index_select(&Tensor::new(rows, table.device())?, 0)
    }

    fn gather_rows_grad(&self, dy: &Tensor, rows: &[u32], grad: &Tensor) -> Result<()> {
        // On CUDA, Candle's `index_add` misplaces its sums in a view with an offset.
        let rows = Tensor::new(rows, dy.device())?;
        accumulate(grad, &grad.zeros_like()?.index_add(&rows, dy, 0)?)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, reverse: bool) -> Result<Tensor> {
        let rows = x.dim(0)?;
        let half = rotation.frequencies.len();
        let table = |values: &Vec<f32>| Tensor::from_slice(values, (rows, 1, half), x.device());
        let [cos, sin] = rotation.tables().each_ref().map(table);
        let cos = cos?;
        let sin = (sin? * if reverse { -1.0 } else { 1.0 })?;
        let heads = x.reshape((rows, (), rotation.head_dim))?;
        let turning = heads.narrow(2, 0, 2 * half)?;
        // The two numbers of each pair get an axis of their own.
        let (pairs, axis) = match rotation.is_interleaved {
            true => (turning.reshape((rows, (), half, 2))?, 3),
            false => (turning.reshape((rows, (), 2, half))?, 2),
        };
        let a = pairs.get_on_dim(axis, 0)?;
        let b = pairs.get_on_dim(axis, 1)?;
        let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
        let second = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
        let mut parts = vec![Tensor::stack(&[first, second], axis)?.flatten_from(2)?];
        if rotation.head_dim > 2 * half {
            parts.push(heads.narrow(2, 2 * half, rotation.head_dim - 2 * half)?);
        }
        Tensor::cat(&parts, 2)?.reshape(x.shape())
    }

    fn attention(&self, qkv: [&Tensor; 3], shape: &AttentionShape) -> Result<Attended> {
        Ok(Attended { output: attention::forward(qkv, shape)?, saved: Vec::new() })
    }

    fn attention_backward(
        &self,
        dy: &Tensor,
        qkv: [&Tensor; 3],
        _saved: &[Tensor],
        shape: &AttentionShape,
    ) -> Result<AttentionGradients> {
        attention::backward(dy, qkv, shape)
    }

    fn convolve(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        positions: &[u32],
    ) -> Result<Tensor> {
        plus(convolution::forward(x, weight, positions)?, bias)
    }

    fn convolve_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        positions: &[u32],
        grad: Option<&Tensor>,
    ) -> Result<Tensor> {
        convolution::backward(dy, x, weight, positions, grad)
    }

    fn recurrence(
        &self,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
        state: Option<&Tensor>,
    ) -> Result<Tensor> {
        recurrence::forward(inputs, shape, state)
    }

    fn recurrence_backward(
        &self,
        dy: &Tensor,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
    ) -> Result<RecurrenceInputs<Tensor>> {
        recurrence::backward(dy, inputs, shape)
    }

    fn head_loss(
        &self,
        x: &Tensor,
        weight: &Tensor,
        shape: &LossShape,
        grad: Option<&Tensor>,
    ) -> Result<HeadLosses> {
        loss::head_loss(x, weight, shape, grad)
    }

    fn squared_norm(&self, tensors: &[&Tensor]) -> Result<f64> {
        tensors.iter().map(|x| x.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar::<f64>()).sum()
    }

    fn adamw(&self, state: AdamState, step: &AdamStep) -> Result<()> {
        let [beta1, beta2] = step.betas;
        let [correction1, correction2] = step.bias_corrections();
        let grad = (state.grad * step.gradient_scale)?;
        let first = ((state.first_moment * beta1)? + (&grad * (1.0 - beta1))?)?;
        let second = ((state.second_moment * beta2)? + (grad.sqr()? * (1.0 - beta2))?)?;
        let direction = ((&first / correction1)? / ((&second / correction2)?.sqrt()? + step.eps)?)?;
        let decayed = (state.weight * (1.0 - step.lr * step.weight_decay))?;
        overwrite(state.weight, &(decayed - (direction * step.lr)?)?)?;
        overwrite(state.first_moment, &first)?;
        overwrite(state.second_moment, &second)?;
        overwrite(state.grad, &grad.zeros_like()?)
    }

    // Candle has no operations on bits, so this and `dequantize` go through the host.
    fn adamw_8bit(&self, state: ByteAdamState, step: &AdamStep, first: usize) -> Result<()> {
        let tensors = [state.weight, state.grad, state.scales[0], state.scales[1]];
        let mut numbers = [const { Vec::new() }; 4];
        for (numbers, tensor) in numbers.iter_mut().zip(tensors) {
            *numbers = tensor.to_vec1::<f32>()?;
        }
        let mut codes = [state.codes[0].to_vec1::<u32>()?, state.codes[1].to_vec1()?];
        let numbers_lent = numbers.each_mut().map(Vec::as_mut_slice);
        byte_moments::blocks(numbers_lent, codes.each_mut().map(Vec::as_mut_slice), first)
            .for_each(|block| block.update(step.factors(), byte_moments::rounding_key(step)));

        for (tensor, numbers) in tensors.into_iter().zip(numbers) {
            overwrite(tensor, &Tensor::new(numbers, tensor.device())?)?;
        }
        let mut codes = state.codes.into_iter().zip(codes);
        codes.try_for_each(|(tensor, words)| {
            overwrite(tensor, &Tensor::new(words, tensor.device())?)
        })
    }

    fn mix(&self, target: &Tensor, own: f32, other: &Tensor, factor: f32) -> Result<()> {
        overwrite(target, &((target * f64::from(own))? + (other * f64::from(factor))?)?)
    }

    fn multiply(&self, [a, b]: [&Tensor; 2], are_transposed: [bool; 2]) -> Result<Tensor> {
        let turned = |x: &Tensor, is_transposed| if is_transposed { x.t() } else { Ok(x.clone()) };
        turned(a, are_transposed[0])?.matmul(&turned(b, are_transposed[1])?)
    }

    fn unit_norm(&self, x: &Tensor, least: f32) -> Result<Tensor> {
        x / self.squared_norm(&[x])?.sqrt().max(least.into())
    }

    fn dequantize(&self, words: &Tensor, layout: nf4::Layout) -> Result<Tensor> {
        let mut numbers = vec![0.0; layout.numbers()];
        layout.decode(&words.to_vec1()?, 0, &mut numbers);
        Tensor::from_vec(numbers, &layout.shape, words.device())
    }
}
