//! Ops that cut, join or scale the columns of a matrix.

use std::ops::Range;

use candle_core::{Result, Tensor};
use recipec_plan::schema::Activation;

use super::{Parameter, Tape, Var};
use crate::{Backend, Op};

impl<'a> Tape<'a> {
    /// The same numbers, in rows of `width`.
    pub fn reshape(&mut self, x: &Var, width: usize) -> Result<Var> {
        let (input, dims) = (x.step, x.value.dims2()?);
        if dims.1 == width {
            return Ok(x.clone());
        }
        let value = x.value.reshape(((), width))?;
        Ok(self.record(value, input.is_some(), move |dy, gradients| {
            gradients.add(input, dy.reshape(dims)?)
        }))
    }

    /// The `columns` of each of a row's `heads`.
    pub fn slice_columns(&mut self, x: &Var, heads: usize, columns: Range<usize>) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Copy);
        let width = x.value.dim(1)?;
        let sliced_width = heads * columns.len();
        let x = self.reshape(x, width / heads)?;
        let (input, (rows, head_dim)) = (x.step, x.value.dims2()?);
        let value = kernels.slice_columns(&x.value, columns.clone())?;
        let sliced = self.record(value, input.is_some(), move |dy, gradients| {
            let zeros = |width| {
                (width > 0)
                    .then(|| Tensor::zeros((rows, width), dy.dtype(), dy.device()))
                    .transpose()
            };
            let parts = [zeros(columns.start)?, Some(dy.clone()), zeros(head_dim - columns.end)?];
            gradients
                .add(input, kernels.join_columns(&Vec::from_iter(parts.into_iter().flatten()))?)
        });
        self.reshape(&sliced, sliced_width)
    }

    /// Side by side, head by head.
    pub fn join_columns(&mut self, parts: &[&Var], heads: usize) -> Result<Var> {
        let kernels = self.backend.kernels(Op::Copy);
        let mut values = Vec::new();
        let mut inputs = Vec::new();
        let mut end = 0;
        for part in parts {
            let head_dim = part.value.dim(1)? / heads;
            let part = self.reshape(part, head_dim)?;
            inputs.extend(part.step.map(|step| (step, end..end + head_dim)));
            values.push(part.value);
            end += head_dim;
        }
        let joined = self.record(
            kernels.join_columns(&values)?,
            !inputs.is_empty(),
            move |dy, gradients| {
                inputs.into_iter().try_for_each(|(step, columns)| {
                    gradients.add(Some(step), kernels.slice_columns(&dy, columns)?)
                })
            },
        );
        self.reshape(&joined, heads * end)
    }

    /// Multiplies each row by the one row of `weight`. If that is narrower, each of its numbers is
    /// for a run of columns.
    pub fn scale_columns(&mut self, x: &Var, weight: &'a Parameter) -> Result<Var> {
        let (backend, x) = (self.backend, x.clone());
        let (width, numbers) = (x.value.dim(1)?, weight.value.elem_count());
        let owners = Vec::from_iter((0..width).map(|column| (column / (width / numbers)) as u32));
        let gathering = backend.kernels(Op::Embedding);
        let row = match numbers == width {
            true => weight.value.clone(),
            false => gathering
                .gather_rows(&weight.value.reshape((numbers, 1))?, &owners)?
                .reshape((1, width))?,
        };
        let product = |a: &Tensor, b: &Tensor| {
            backend.kernels(Op::Activation).activation(a, Some(b), Activation::Identity.into())
        };
        let weighted = move |rows: &Tensor| {
            product(rows, &gathering.gather_rows(&row, &vec![0; rows.dim(0)?])?)
        };
        let needs_gradient = x.needs_gradient() || weight.grad.is_some();
        Ok(self.record(weighted(&x.value)?, needs_gradient, move |dy, gradients| {
            if let Some(grad) = &weight.grad {
                add_column_sums(backend, &product(&dy, &x.value)?, &owners, grad)?;
            }
            x.step.map_or(Ok(()), |_| gradients.add(x.step, weighted(&dy)?))
        }))
    }
}

/// Adds each column's sum to its owner's number in `grad`.
fn add_column_sums(backend: &Backend, x: &Tensor, owners: &[u32], grad: &Tensor) -> Result<()> {
    let summing = backend.kernels(Op::Linear);
    if grad.elem_count() == owners.len() {
        return summing.bias_grad(x, &grad.flatten_all()?);
    }
    let sums = Tensor::zeros(owners.len(), grad.dtype(), grad.device())?;
    summing.bias_grad(x, &sums)?;
    let sums = backend.kernels(Op::Copy).cast(&sums.reshape(((), 1))?, x.dtype())?;
    backend.kernels(Op::Embedding).gather_rows_grad(&sums, owners, &grad.reshape(((), 1))?)
}
