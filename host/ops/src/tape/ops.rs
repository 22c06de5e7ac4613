//! The differentiable ops: each runs a kernel and records its backward pass.

use candle_core::{DType, Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings};

use super::kept::Origin;
use super::{Layer, Parameter, Tape, Var};
use crate::{Dropout, Factors, HeadLosses, LossShape, Op, Rotation};

impl<'a> Tape<'a> {
    /// A matrix from the host, such as pixels.
    pub fn input(&self, numbers: Vec<f32>, width: usize) -> Result<Var> {
        let shape = (numbers.len() / width, width);
        let kernels = self.backend.kernels(Op::Embedding);
        kernels.input(numbers, shape, self.backend.device()).map(Var::constant)
    }

    /// The numbers of `x`, row by row. It waits for the device.
    pub fn output(&self, x: &Var) -> Result<Vec<f32>> {
        self.backend.kernels(Op::Copy).cast(&x.value, DType::F32)?.flatten_all()?.to_vec1()
    }

    /// The row of `padding_id` gets no gradient.
    pub fn embedding(
        &mut self,
        table: &'a Parameter,
        ids: Vec<u32>,
        padding_id: Option<u32>,
    ) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Embedding);
        let value = kernels.gather_rows(&table.value, &ids)?;
        Ok(self.record(value, table.grad.is_some(), move |dy, _| {
            let (rows, kept): (Vec<u32>, Vec<u32>) =
                (0..).zip(&ids).filter(|(_, id)| Some(**id) != padding_id).unzip();
            match &table.grad {
                Some(grad) if kept.len() == ids.len() => kernels.gather_rows_grad(&dy, &ids, grad),
                Some(grad) if !kept.is_empty() => {
                    kernels.gather_rows_grad(&kernels.gather_rows(&dy, &rows)?, &kept, grad)
                }
                _ => Ok(()),
            }
        }))
    }

    /// The sum of several lookups in `table`, each with a weight for each of its rows.
    pub fn mix_rows(
        &mut self,
        table: &'a Parameter,
        lookups: Vec<(Vec<u32>, Vec<f32>)>,
    ) -> Result<Var> {
        let mut sum: Option<Var> = None;
        for (rows, weights) in lookups {
            let rows = self.embedding(table, rows, None)?;
            let term = self.scale_rows(&rows, weights)?;
            sum = Some(sum.map_or(Ok(term.clone()), |sum| self.add(&sum, &term))?);
        }
        sum.ok_or_else(|| candle_core::Error::msg("there is nothing to mix"))
    }

    /// The rows of `a`, then those of `b`.
    pub fn join_rows(&mut self, a: &Var, b: &Var) -> Result<Var> {
        let value =
            self.backend.kernels(Op::Copy).join_rows(&[a.value.clone(), b.value.clone()])?;
        let rows = a.value.dim(0)?;
        let a = a.step;
        let b = b.step;
        Ok(self.record(value, a.or(b).is_some(), move |dy, gradients| {
            gradients.add(a, dy.narrow(0, 0, rows)?)?;
            gradients.add(b, dy.narrow(0, rows, dy.dim(0)? - rows)?)
        }))
    }

    pub fn select_rows(&mut self, x: &Var, rows: Vec<u32>) -> Result<Var> {
        let [kernels, copying] = [Op::Embedding, Op::Copy].map(|op| self.backend.kernels(op));
        let (input, shape) = (x.step, x.value.shape().clone());
        let value = kernels.gather_rows(&x.value, &rows)?;
        Ok(self.record(value, input.is_some(), move |dy, gradients| {
            let dx = Tensor::zeros(shape, DType::F32, dy.device())?;
            kernels.gather_rows_grad(&dy, &rows, &dx)?;
            gradients.add(input, copying.cast(&dx, dy.dtype())?)
        }))
    }

    /// A matrix of `count` rows, to each of which the rows of `x` with that target are added.
    pub fn sum_rows(&mut self, x: &Var, targets: Vec<u32>, count: usize) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Embedding);
        let input = x.step;
        let sums = Tensor::zeros((count, x.value.dim(1)?), DType::F32, x.value.device())?;
        kernels.gather_rows_grad(&x.value, &targets, &sums)?;
        let value = self.backend.kernels(Op::Copy).cast(&sums, x.value.dtype())?;
        Ok(self.record(value, input.is_some(), move |dy, gradients| {
            gradients.add(input, kernels.gather_rows(&dy, &targets)?)
        }))
    }

    pub fn scale(&mut self, x: &Var, factor: f32) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Scaling);
        let input = x.step;
        let factor = Factors::Same(factor);
        let value = kernels.scale_rows(&x.value, factor)?;
        Ok(self.record(value, input.is_some(), move |dy, gradients| {
            gradients.add(input, kernels.scale_rows(&dy, factor)?)
        }))
    }

    pub fn scale_rows(&mut self, x: &Var, factors: Vec<f32>) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Scaling);
        let input = x.step;
        let value = kernels.scale_rows(&x.value, Factors::EachRow(&factors))?;
        Ok(self.record(value, input.is_some(), move |dy, gradients| {
            gradients.add(input, kernels.scale_rows(&dy, Factors::EachRow(&factors))?)
        }))
    }

    /// Scales each row of `x` by a weight that the host has worked out from `scores`.
    /// `scores_gradient` takes the gradient of the weights back to the numbers of `scores`.
    pub fn weigh_rows(
        &mut self,
        x: &Var,
        weights: Vec<f32>,
        scores: &Var,
        scores_gradient: impl FnOnce(&[f32]) -> Result<Vec<f32>> + 'a,
    ) -> Result<Var> {
        let backend = self.backend;
        let x = x.clone();
        let scores = scores.clone();
        let kernels = backend.kernels(Op::Scaling);
        let value = kernels.scale_rows(&x.value, Factors::EachRow(&weights))?;
        Ok(self.record(value, x.step.or(scores.step).is_some(), move |dy, gradients| {
            gradients.add(x.step, kernels.scale_rows(&dy, Factors::EachRow(&weights))?)?;
            let dscores = scores_gradient(&kernels.dot_rows(&dy, &x.value)?.to_vec1()?)?;
            let dscores = backend.kernels(Op::Embedding).input(
                dscores,
                scores.value.dims2()?,
                backend.device(),
            )?;
            gradients.add(scores.step, dscores)
        }))
    }

    pub fn norm(&mut self, x: &Var, layer: &'a Layer, norm: NormSettings) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Norm);
        let value = kernels.norm(&x.value, &layer.weight.value, layer.bias_value(), norm)?;
        Ok(self.record_norm(value, x.clone(), layer, norm))
    }

    /// `a + b`, and its norm.
    pub fn add_norm(
        &mut self,
        [a, b]: [&Var; 2],
        layer: &'a Layer,
        norm: NormSettings,
    ) -> Result<[Var; 2]> {
        let kernels = self.backend.kernels(Op::Norm);
        let terms = [&a.value, &b.value];
        let [sum, normed] =
            kernels.add_norm(terms, &layer.weight.value, layer.bias_value(), norm)?;
        let sum = self.record_sum(sum, a, b);
        Ok([sum.clone(), self.record_norm(normed, sum, layer, norm)])
    }

    fn record_norm(&mut self, value: Tensor, x: Var, layer: &'a Layer, norm: NormSettings) -> Var {
        let kernels = self.backend.kernels(Op::Norm);
        let scale = &layer.weight;
        let bias = layer.bias_value().cloned();
        let origin = Origin::Norm { x: x.value.clone(), scale: scale.value.clone(), bias, norm };
        let normed =
            self.record(value, x.step.is_some() || layer.is_trained(), move |dy, gradients| {
                if let Some(grad) = layer.bias_grad() {
                    kernels.bias_grad(&dy, grad)?;
                }
                let residual = x.step.and_then(|step| gradients.take(step));
                let grad = scale.grad.as_ref();
                let dx = kernels.norm_backward(
                    &dy,
                    &x.value,
                    &scale.value,
                    norm,
                    residual.as_ref(),
                    grad,
                )?;
                gradients.add(x.step, dx)
            });
        self.with_origin(normed, origin)
    }

    /// `activation(x) × factor`.
    pub fn activation(
        &mut self,
        x: &Var,
        factor: Option<&Var>,
        kind: ActivationSettings,
    ) -> Result<Var> {
        let value = self.backend.kernels(Op::Activation).activation(
            &x.value,
            factor.map(Var::value),
            kind,
        )?;
        Ok(self.record_activation(value, x, factor, kind))
    }

    pub(super) fn record_activation(
        &mut self,
        value: Tensor,
        x: &Var,
        factor: Option<&Var>,
        kind: ActivationSettings,
    ) -> Var {
        let kernels = self.backend.kernels(Op::Activation);
        let x = x.clone();
        let factor_step = factor.and_then(|factor| factor.step);
        let factor = factor.map(|factor| factor.value.clone());
        let origin = Origin::Activation { x: x.value.clone(), factor: factor.clone(), kind };
        let output = self.record(value, x.step.or(factor_step).is_some(), move |dy, gradients| {
            let (dx, dfactor) =
                kernels.activation_backward(&dy, &x.value, factor.as_ref(), kind)?;
            gradients.add(x.step, dx)?;
            dfactor.map_or(Ok(()), |dfactor| gradients.add(factor_step, dfactor))
        });
        self.with_origin(output, origin)
    }

    pub fn clamp(&mut self, x: &Var, bounds: [f32; 2]) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Activation);
        let x = x.clone();
        let value = kernels.clamp(&x.value, None, bounds)?;
        Ok(self.record(value, x.step.is_some(), move |dy, gradients| {
            gradients.add(x.step, kernels.clamp(&x.value, Some(&dy), bounds)?)
        }))
    }

    pub fn add(&mut self, a: &Var, b: &Var) -> Result<Var> {
        let value = self.backend.kernels(Op::Add).add(&a.value, &b.value)?;
        Ok(self.record_sum(value, a, b))
    }

    pub(super) fn record_sum(&mut self, value: Tensor, a: &Var, b: &Var) -> Var {
        let (a, b) = (a.step, b.step);
        self.record(value, a.or(b).is_some(), move |dy, gradients| {
            gradients.add(a, dy.clone())?;
            gradients.add(b, dy)
        })
    }

    pub fn dropout(&mut self, x: Var, dropout: Option<Dropout>) -> Result<Var> {
        let Some(dropout) = dropout else { return Ok(x) };
        let kernels = self.backend.kernels(Op::Dropout);
        let input = x.step;
        let value = kernels.dropout(&x.value, &dropout)?;
        Ok(self.record(value, input.is_some(), move |dy, gradients| {
            gradients.add(input, kernels.dropout(&dy, &dropout)?)
        }))
    }

    pub fn rotate(&mut self, x: &Var, rotation: &'a Rotation) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Rotation);
        let input = x.step;
        let value = kernels.rotate(&x.value, rotation, false)?;
        Ok(self.record(value, input.is_some(), move |dy, gradients| {
            gradients.add(input, kernels.rotate(&dy, rotation, true)?)
        }))
    }

    /// Each row's cross-entropy, for a `shape` without weights.
    pub fn losses(&self, x: &Var, head: &Parameter, shape: &LossShape) -> Result<Tensor> {
        Ok(self
            .backend
            .kernels(Op::HeadLoss)
            .head_loss(&x.value, &head.value, shape, None)?
            .cross_entropy)
    }

    /// Ends the tape with the head and its losses. If `shape` has weights, the whole backward pass runs.
    pub fn finish_with_loss(
        self,
        x: Var,
        head: &Parameter,
        shape: &LossShape,
    ) -> Result<HeadLosses> {
        let kernels = self.backend.kernels(Op::HeadLoss);
        let mut losses = kernels.head_loss(&x.value, &head.value, shape, head.grad.as_ref())?;
        let output = x.step;
        drop(x);
        if let Some(dx) = losses.dx.take() {
            self.backward(output, dx, 0)?;
        }
        Ok(losses)
    }
}
