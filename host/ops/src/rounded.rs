//! bf16 from kernels that compute in f32: inputs are widened, and each result is rounded once.

use candle_core::{DType, Device, Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings, nf4};

use crate::{
    AdamState, AdamStep, Attended, AttentionGradients, AttentionShape, ByteAdamState, Dropout,
    Factors, HeadLosses, Kernels, LossShape, RecurrenceInputs, RecurrenceShape, Rotation, Teacher,
};

pub(crate) struct Rounded<Inner>(pub Inner);

fn wide(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(DType::F32)
}

fn wide_option(x: Option<&Tensor>) -> Result<Option<Tensor>> {
    x.map(wide).transpose()
}

fn wide_shape(shape: &AttentionShape) -> Result<AttentionShape> {
    let bias = wide_option(shape.bias.as_ref())?;
    let sinks = wide_option(shape.sinks.as_ref())?;
    Ok(AttentionShape { bias, sinks, ..shape.clone() })
}

fn rounded(x: Tensor) -> Result<Tensor> {
    x.to_dtype(DType::BF16)
}

fn round_into(copy: Option<&Tensor>, weight: &Tensor) -> Result<()> {
    copy.map_or(Ok(()), |copy| copy.slice_set(&rounded(weight.clone())?, 0, 0))
}

impl<Inner: Kernels> Kernels for Rounded<Inner> {
    fn input(&self, numbers: Vec<f32>, shape: (usize, usize), device: &Device) -> Result<Tensor> {
        rounded(self.0.input(numbers, shape, device)?)
    }

    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        rounded(self.0.linear(&wide(x)?, &wide(weight)?, wide_option(bias)?.as_ref())?)
    }

    fn linear_onto(&self, x: &Tensor, weight: &Tensor, onto: Tensor) -> Result<Tensor> {
        rounded(self.0.linear_onto(&wide(x)?, &wide(weight)?, wide(&onto)?)?)
    }

    fn linear_input_grad(
        &self,
        dy: &Tensor,
        weight: &Tensor,
        onto: Option<Tensor>,
    ) -> Result<Tensor> {
        rounded(self.0.linear_input_grad(
            &wide(dy)?,
            &wide(weight)?,
            wide_option(onto.as_ref())?,
        )?)
    }

    fn linear_weight_grad(&self, dy: &Tensor, x: &Tensor, grad: &Tensor) -> Result<()> {
        self.0.linear_weight_grad(&wide(dy)?, &wide(x)?, grad)
    }

    fn bias_grad(&self, dy: &Tensor, grad: &Tensor) -> Result<()> {
        self.0.bias_grad(&wide(dy)?, grad)
    }

    fn norm(
        &self,
        x: &Tensor,
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<Tensor> {
        rounded(self.0.norm(&wide(x)?, &wide(scale)?, wide_option(bias)?.as_ref(), norm)?)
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
        let dy = wide(dy)?;
        let x = wide(x)?;
        let scale = wide(scale)?;
        let residual = wide_option(residual)?;
        rounded(self.0.norm_backward(&dy, &x, &scale, norm, residual.as_ref(), grad)?)
    }

    fn activation(
        &self,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<Tensor> {
        rounded(self.0.activation(&wide(x)?, wide_option(factor)?.as_ref(), kind)?)
    }

    fn activation_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let dy = wide(dy)?;
        let x = wide(x)?;
        let factor = wide_option(factor)?;
        let (dx, dfactor) = self.0.activation_backward(&dy, &x, factor.as_ref(), kind)?;
        Ok((rounded(dx)?, dfactor.map(rounded).transpose()?))
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        rounded(self.0.add(&wide(a)?, &wide(b)?)?)
    }

    fn clamp(&self, x: &Tensor, dy: Option<&Tensor>, bounds: [f32; 2]) -> Result<Tensor> {
        rounded(self.0.clamp(&wide(x)?, wide_option(dy)?.as_ref(), bounds)?)
    }

    fn scale_rows(&self, x: &Tensor, factors: Factors) -> Result<Tensor> {
        rounded(self.0.scale_rows(&wide(x)?, factors)?)
    }

    fn dot_rows(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.0.dot_rows(&wide(a)?, &wide(b)?)
    }

    fn dropout(&self, x: &Tensor, dropout: &Dropout) -> Result<Tensor> {
        rounded(self.0.dropout(&wide(x)?, dropout)?)
    }

    fn gather_rows(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        rounded(self.0.gather_rows(&wide(table)?, rows)?)
    }

    fn gather_rows_grad(&self, dy: &Tensor, rows: &[u32], grad: &Tensor) -> Result<()> {
        self.0.gather_rows_grad(&wide(dy)?, rows, grad)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, reverse: bool) -> Result<Tensor> {
        rounded(self.0.rotate(&wide(x)?, rotation, reverse)?)
    }

    fn attention(&self, [q, k, v]: [&Tensor; 3], shape: &AttentionShape) -> Result<Attended> {
        let Attended { output, saved } =
            self.0.attention([&wide(q)?, &wide(k)?, &wide(v)?], &wide_shape(shape)?)?;
        Ok(Attended { output: rounded(output)?, saved })
    }

    fn attention_backward(
        &self,
        dy: &Tensor,
        [q, k, v]: [&Tensor; 3],
        saved: &[Tensor],
        shape: &AttentionShape,
    ) -> Result<AttentionGradients> {
        let qkv = [&wide(q)?, &wide(k)?, &wide(v)?];
        let AttentionGradients { qkv: [dq, dk, dv], bias, sinks } =
            self.0.attention_backward(&wide(dy)?, qkv, saved, &wide_shape(shape)?)?;
        Ok(AttentionGradients {
            qkv: [rounded(dq)?, rounded(dk)?, rounded(dv)?],
            bias: bias.map(rounded).transpose()?,
            sinks: sinks.map(rounded).transpose()?,
        })
    }

    fn convolve(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        positions: &[u32],
    ) -> Result<Tensor> {
        rounded(self.0.convolve(
            &wide(x)?,
            &wide(weight)?,
            wide_option(bias)?.as_ref(),
            positions,
        )?)
    }

    fn convolve_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        positions: &[u32],
        grad: Option<&Tensor>,
    ) -> Result<Tensor> {
        rounded(self.0.convolve_backward(&wide(dy)?, &wide(x)?, &wide(weight)?, positions, grad)?)
    }

    fn recurrence(
        &self,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
        state: Option<&Tensor>,
    ) -> Result<Tensor> {
        rounded(self.0.recurrence(&inputs.try_map(wide)?, shape, state)?)
    }

    fn recurrence_backward(
        &self,
        dy: &Tensor,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
    ) -> Result<RecurrenceInputs<Tensor>> {
        let grads = self.0.recurrence_backward(&wide(dy)?, &inputs.try_map(wide)?, shape)?;
        grads.try_map(|grad| rounded(grad.clone()))
    }

    fn head_loss(
        &self,
        x: &Tensor,
        weight: &Tensor,
        shape: &LossShape,
        grad: Option<&Tensor>,
    ) -> Result<HeadLosses> {
        let x_of_teacher = wide_option(shape.teacher.map(|teacher| teacher.x))?;
        let weight_of_teacher = wide_option(shape.teacher.map(|teacher| teacher.weight))?;
        let tensors = x_of_teacher.as_ref().zip(weight_of_teacher.as_ref());
        let teacher = shape.teacher.zip(tensors).map(|(teacher, (x, weight))| Teacher {
            x,
            weight,
            ..teacher
        });
        let losses =
            self.0.head_loss(&wide(x)?, &wide(weight)?, &LossShape { teacher, ..*shape }, grad)?;
        Ok(HeadLosses { dx: losses.dx.map(rounded).transpose()?, ..losses })
    }

    fn squared_norm(&self, tensors: &[&Tensor]) -> Result<f64> {
        self.0.squared_norm(tensors)
    }

    fn adamw(&self, state: AdamState, step: &AdamStep) -> Result<()> {
        self.0.adamw(state, step)?;
        round_into(state.rounded, state.weight)
    }

    fn adamw_8bit(&self, state: ByteAdamState, step: &AdamStep, first: usize) -> Result<()> {
        self.0.adamw_8bit(state, step, first)?;
        round_into(state.rounded, state.weight)
    }

    fn mix(&self, target: &Tensor, own: f32, other: &Tensor, factor: f32) -> Result<()> {
        self.0.mix(target, own, other, factor)
    }

    fn multiply(&self, factors: [&Tensor; 2], are_transposed: [bool; 2]) -> Result<Tensor> {
        self.0.multiply(factors, are_transposed)
    }

    fn unit_norm(&self, x: &Tensor, least: f32) -> Result<Tensor> {
        self.0.unit_norm(x, least)
    }

    fn dequantize(&self, words: &Tensor, layout: nf4::Layout) -> Result<Tensor> {
        rounded(self.0.dequantize(words, layout)?)
    }
}
