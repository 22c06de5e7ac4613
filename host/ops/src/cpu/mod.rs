//! The tuned CPU form of every op. This file lends tensors to the kernels, which take slices.

mod activation;
mod attention;
mod blocks;
mod convolution;
mod loss;
mod matmul;
mod nf4_weights;
mod norm;
mod optimizer;
mod recurrence;
mod rope;
mod rows;
mod simd;
mod storage;

use candle_core::{Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings, nf4};

use self::matmul::{Store, Threads, matmul};
use self::rows::{TASK_NUMBERS, add_column_sums, add_partial_sums, add_to, for_each_row, row};
use self::storage::{matrix, matrix_mut, produce, read, write};
use crate::{
    AdamState, AdamStep, Attended, AttentionGradients, AttentionShape, ByteAdamState, Dropout,
    Factors, HeadLosses, Kernels, LossShape, RecurrenceInputs, RecurrenceShape, Rotation,
};

pub struct TunedCpu;

/// A new tensor shaped like `x`, from a kernel that cannot fail.
fn like(x: &Tensor, kernel: impl FnOnce(&mut [f32])) -> Result<Tensor> {
    produce(x.shape(), |out| {
        kernel(out);
        Ok(())
    })
}

fn update(x: &Tensor, kernel: impl FnOnce(&mut [f32])) -> Result<()> {
    write(x, |numbers| {
        kernel(numbers);
        Ok(())
    })
}

fn project(out: &mut [f32], x: &Tensor, weight: &Tensor, store: Store) -> Result<()> {
    let (outputs, inputs) = weight.dims2()?;
    let x = read(x)?;
    let weight = read(weight)?;
    let x = matrix(&x, inputs)?;
    let weight = matrix(&weight, inputs)?;
    matmul(matrix_mut(out, outputs)?, x, weight.t(), store, Threads::All);
    Ok(())
}

impl Kernels for TunedCpu {
    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let bias = bias.map(read).transpose()?;
        let store = bias.as_deref().map_or(Store::Overwrite, Store::WithBias);
        produce((x.dim(0)?, weight.dim(0)?), |out| project(out, x, weight, store))
    }

    fn linear_onto(&self, x: &Tensor, weight: &Tensor, onto: Tensor) -> Result<Tensor> {
        write(&onto, |out| project(out, x, weight, Store::Add)).map(|()| onto)
    }

    fn linear_input_grad(
        &self,
        dy: &Tensor,
        weight: &Tensor,
        onto: Option<Tensor>,
    ) -> Result<Tensor> {
        let (outputs, inputs) = weight.dims2()?;
        let product = |dx: &mut [f32], store| {
            let (dy, weight) = (read(dy)?, read(weight)?);
            matmul(
                matrix_mut(dx, inputs)?,
                matrix(&dy, outputs)?,
                matrix(&weight, inputs)?,
                store,
                Threads::All,
            );
            Ok(())
        };
        match onto {
            Some(onto) => write(&onto, |dx| product(dx, Store::Add)).map(|()| onto),
            None => produce((dy.dim(0)?, inputs), |dx| product(dx, Store::Overwrite)),
        }
    }

    fn linear_weight_grad(&self, dy: &Tensor, x: &Tensor, grad: &Tensor) -> Result<()> {
        let (outputs, inputs) = grad.dims2()?;
        let dy = read(dy)?;
        let x = read(x)?;
        write(grad, |grad| {
            matmul(
                matrix_mut(grad, inputs)?,
                matrix(&dy, outputs)?.t(),
                matrix(&x, inputs)?,
                Store::Add,
                Threads::All,
            );
            Ok(())
        })
    }

    fn bias_grad(&self, dy: &Tensor, grad: &Tensor) -> Result<()> {
        let dy = read(dy)?;
        update(grad, |grad| add_column_sums(grad, &dy))
    }

    fn norm(
        &self,
        x: &Tensor,
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<Tensor> {
        let input = read(x)?;
        let scale = read(scale)?;
        let bias = bias.map(read).transpose()?;
        like(x, |out| norm::forward(out, &input, &scale, bias.as_deref(), norm))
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
        let residual = residual.map(read).transpose()?;
        produce(x.shape(), |dx| {
            let sums = norm::backward(
                dx,
                [&read(dy)?, &read(x)?, &read(scale)?],
                residual.as_deref(),
                norm,
            );
            grad.map_or(Ok(()), |grad| update(grad, |grad| add_partial_sums(grad, &sums)))
        })
    }

    fn activation(
        &self,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<Tensor> {
        let (input, factor) = (read(x)?, factor.map(read).transpose()?);
        like(x, |out| activation::forward(out, &input, factor.as_deref(), kind))
    }

    fn activation_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (dy, input) = (read(dy)?, read(x)?);
        let Some(factor) = factor.map(read).transpose()? else {
            return Ok((like(x, |dx| activation::backward(dx, &dy, &input, kind))?, None));
        };
        let mut dfactor = None;
        let dx = produce(x.shape(), |dx| {
            let kernel =
                |out: &mut [f32]| activation::backward_gated(dx, out, [&dy, &input, &factor], kind);
            like(x, kernel).map(|tensor| dfactor = Some(tensor))
        })?;
        Ok((dx, dfactor))
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (left, right) = (&*read(a)?, &*read(b)?);
        like(a, |out| {
            for_each_row(
                out,
                TASK_NUMBERS,
                #[inline(always)]
                |task, out| {
                    let start = task * TASK_NUMBERS;
                    for ((out, a), b) in out.iter_mut().zip(&left[start..]).zip(&right[start..]) {
                        *out = a + b;
                    }
                },
            );
        })
    }

    fn clamp(&self, x: &Tensor, dy: Option<&Tensor>, bounds: [f32; 2]) -> Result<Tensor> {
        let (input, dy) = (read(x)?, dy.map(read).transpose()?);
        like(x, |out| activation::clamp(out, &input, dy.as_deref(), bounds))
    }

    fn scale_rows(&self, x: &Tensor, factors: Factors) -> Result<Tensor> {
        let (width, input) = (x.dim(1)?, &*read(x)?);
        like(x, |out| {
            for_each_row(
                out,
                width,
                #[inline(always)]
                |index, out| {
                    let factor = factors.of_row(index);
                    out.iter_mut()
                        .zip(row(input, index, width))
                        .for_each(|(out, x)| *out = x * factor);
                },
            );
        })
    }

    fn dot_rows(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (rows, width) = a.dims2()?;
        let a = &*read(a)?;
        let b = &*read(b)?;
        produce(rows, |out| {
            for_each_row(
                out,
                1,
                #[inline(always)]
                |index, out| {
                    out[0] = simd::sum_of([a, b].map(|x| row(x, index, width)), |[a, b]| a * b);
                },
            );
            Ok(())
        })
    }

    fn dropout(&self, x: &Tensor, dropout: &Dropout) -> Result<Tensor> {
        let (width, input) = (x.dim(1)?, &*read(x)?);
        like(x, |out| {
            for_each_row(
                out,
                width,
                #[inline(always)]
                |index, out| {
                    out.copy_from_slice(row(input, index, width));
                    dropout.mask(index, 0).apply(out, 0);
                },
            );
        })
    }

    fn gather_rows(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let (width, table) = (table.dim(1)?, &*read(table)?);
        produce((rows.len(), width), |out| {
            for_each_row(out, width, |index, out| {
                out.copy_from_slice(row(table, rows[index] as usize, width))
            });
            Ok(())
        })
    }

    fn gather_rows_grad(&self, dy: &Tensor, rows: &[u32], grad: &Tensor) -> Result<()> {
        let (width, dy) = (grad.dim(1)?, read(dy)?);
        update(grad, |grad| {
            for (dy, &target) in dy.chunks(width).zip(rows) {
                add_to(&mut grad[target as usize * width..][..width], dy);
            }
        })
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, reverse: bool) -> Result<Tensor> {
        let (input, width) = (read(x)?, x.dim(1)?);
        let direction = if reverse { -1.0 } else { 1.0 };
        like(x, |out| rope::rotate(out, &input, width, rotation, direction))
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
        tensors.iter().map(|x| Ok(optimizer::squared_norm(&read(x)?))).sum()
    }

    fn adamw(&self, state: AdamState, step: &AdamStep) -> Result<()> {
        write(state.weight, |weight| {
            write(state.grad, |grad| {
                write(state.first_moment, |first| {
                    update(state.second_moment, |second| {
                        optimizer::adamw([weight, grad, first, second], step)
                    })
                })
            })
        })
    }

    fn adamw_8bit(&self, state: ByteAdamState, step: &AdamStep, first: usize) -> Result<()> {
        optimizer::adamw_8bit(state, step, first)
    }

    fn mix(&self, target: &Tensor, own: f32, other: &Tensor, factor: f32) -> Result<()> {
        let other = read(other)?;
        update(target, |target| optimizer::mix(target, own, &other, factor))
    }

    fn multiply(&self, factors: [&Tensor; 2], are_transposed: [bool; 2]) -> Result<Tensor> {
        let numbers = [read(factors[0])?, read(factors[1])?];
        let factor = |side: usize| {
            let plain = matrix(&numbers[side], factors[side].dim(1)?);
            plain.map(|plain| if are_transposed[side] { plain.reversed_axes() } else { plain })
        };
        let (a, b) = (factor(0)?, factor(1)?);
        produce((a.nrows(), b.ncols()), |out| {
            matmul(matrix_mut(out, b.ncols())?, a, b, Store::Overwrite, Threads::All);
            Ok(())
        })
    }

    fn unit_norm(&self, x: &Tensor, least: f32) -> Result<Tensor> {
        let norm = self.squared_norm(&[x])?.sqrt() as f32;
        self.scale_rows(x, Factors::Same(norm.max(least).recip()))
    }

    fn dequantize(&self, words: &Tensor, layout: nf4::Layout) -> Result<Tensor> {
        nf4_weights::dequantize(words, layout)
    }
}
