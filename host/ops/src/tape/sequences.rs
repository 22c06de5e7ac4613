//! Ops that carry something between the rows of a sequence.

use candle_core::{Result, Tensor};

use super::{Layer, Parameter, Tape, Var};
use crate::{Attended, AttentionShape, Backend, Op, RecurrenceInputs, RecurrenceShape};

/// Adds a gradient that has a row for each token to its parameter's.
fn add_rows(backend: &Backend, rows: &Tensor, parameter: &Parameter) -> Result<()> {
    parameter.grad.as_ref().map_or(Ok(()), |grad| backend.kernels(Op::Linear).bias_grad(rows, grad))
}

impl<'a> Tape<'a> {
    /// `bias` and `sinks` become the shape's.
    pub fn attention(
        &mut self,
        qkv: [Var; 3],
        bias: Option<Var>,
        sinks: Option<&'a Parameter>,
        mut shape: AttentionShape,
    ) -> Result<Var> {
        let bias_step = bias.as_ref().and_then(|bias| bias.step);
        shape.bias = bias.map(|bias| bias.value);
        shape.sinks = sinks.map(|sinks| sinks.value.clone());
        let kernels = self.backend.kernels(Op::Attention);
        let Attended { output, saved } =
            kernels.attention(qkv.each_ref().map(Var::value), &shape)?;
        let needs_gradient = bias_step.is_some()
            || sinks.is_some_and(|sinks| sinks.grad.is_some())
            || qkv.iter().any(Var::needs_gradient);
        Ok(self.record(output, needs_gradient, move |dy, gradients| {
            let values = qkv.each_ref().map(Var::value);
            let grads = kernels.attention_backward(&dy, values, &saved, &shape)?;
            if let Some(dbias) = grads.bias {
                gradients.add(bias_step, dbias)?;
            }
            if let Some((rows, sinks)) = grads.sinks.zip(sinks) {
                add_rows(gradients.backend, &rows, sinks)?;
            }
            qkv.iter().zip(grads.qkv).try_for_each(|(x, grad)| gradients.add(x.step, grad))
        }))
    }

    pub fn convolve(&mut self, x: &Var, layer: &'a Layer, positions: Vec<u32>) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Convolution);
        let (input, x, weight) = (x.step, x.value.clone(), &layer.weight);
        let value = kernels.convolve(&x, &weight.value, layer.bias_value(), &positions)?;
        Ok(self.record(value, input.is_some() || layer.is_trained(), move |dy, gradients| {
            if let Some(bias) = &layer.bias {
                add_rows(gradients.backend, &dy, bias)?;
            }
            let dx = kernels.convolve_backward(
                &dy,
                &x,
                &weight.value,
                &positions,
                weight.grad.as_ref(),
            )?;
            gradients.add(input, dx)
        }))
    }

    /// `inputs` are the activations of [`RecurrenceInputs`], and the parameters `a_log` and `dt_bias`.
    pub fn recurrence(
        &mut self,
        inputs: &[&Var],
        [a_log, dt_bias]: &'a [Parameter; 2],
        shape: RecurrenceShape,
        state: Option<&Tensor>,
    ) -> Result<Var> {
        let [queries, keys, values, steps, strengths @ ..] = inputs else {
            candle_core::bail!("a recurrence lacks an input")
        };
        let tensors = RecurrenceInputs {
            queries: queries.value.clone(),
            keys: keys.value.clone(),
            values: values.value.clone(),
            steps: steps.value.clone(),
            strengths: strengths.first().map(|strengths| strengths.value.clone()),
            a_log: a_log.value.clone(),
            dt_bias: dt_bias.value.clone(),
        };
        let inputs = Vec::from_iter(inputs.iter().map(|input| input.step));
        let needs_gradient =
            a_log.grad.is_some() || dt_bias.grad.is_some() || inputs.iter().any(Option::is_some);
        let kernels = self.backend.kernels(Op::Recurrence);
        let value = kernels.recurrence(&tensors, &shape, state)?;
        Ok(self.record(value, needs_gradient, move |dy, gradients| {
            let grads = kernels.recurrence_backward(&dy, &tensors, &shape)?;
            add_rows(gradients.backend, &grads.a_log, a_log)?;
            add_rows(gradients.backend, &grads.dt_bias, dt_bias)?;
            inputs
                .into_iter()
                .zip(grads.activations())
                .try_for_each(|(input, grad)| gradients.add(input, grad))
        }))
    }
}
