//! The head with its cross-entropy. Each chunk of logits turns into its own gradient in place.

use candle_core::{Device, Result, Tensor};
use rayon::prelude::*;

use super::activation::softcap;
use super::matmul::{Store, Threads, matmul};
use super::simd::{exponentiate, sum_of, vectorised};
use super::storage::{matrix, matrix_mut, produce, read, write};
use crate::LossShape;

pub(super) fn head_loss(
    x: &Tensor,
    weight: &Tensor,
    shape: &LossShape,
    grad: Option<&Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let ((rows, width), vocab) = (x.dims2()?, weight.dim(0)?);
    let (x, weight) = (read(x)?, read(weight)?);
    let weight = matrix(&weight, width)?;
    let mut losses = Vec::with_capacity(rows);
    let mut scratch = vec![0.0; rows.min(LossShape::CHUNK_ROWS) * vocab];
    let gradient_rows = if shape.weights.is_some() { rows } else { 0 };
    let dx = produce((gradient_rows, width), |dx| {
        let mut dx = dx.chunks_mut(LossShape::CHUNK_ROWS * width);
        let chunks =
            x.chunks(LossShape::CHUNK_ROWS * width).zip(shape.labels.chunks(LossShape::CHUNK_ROWS));
        for (x, labels) in chunks {
            let x = matrix(x, width)?;
            let logits = &mut scratch[..labels.len() * vocab];
            matmul(matrix_mut(logits, vocab)?, x, weight.t(), Store::Overwrite, Threads::All);
            let first = losses.len();
            let rows = logits.par_chunks_mut(vocab).zip(labels).enumerate();
            losses.par_extend(rows.map(|(row, (logits, &label))| {
                let weight = shape.weights.map(|weights| weights.of_row(first + row));
                vectorised(
                    #[inline(always)]
                    || row_loss(logits, label as usize, shape, weight),
                )
            }));
            let Some(dx) = dx.next() else { continue };
            let dlogits = matrix(logits, vocab)?;
            matmul(matrix_mut(dx, width)?, dlogits, weight, Store::Overwrite, Threads::All);
            if let Some(grad) = grad {
                write(grad, |grad| {
                    matmul(matrix_mut(grad, width)?, dlogits.t(), x, Store::Add, Threads::All);
                    Ok(())
                })?;
            }
        }
        Ok(())
    })?;
    Ok((Tensor::from_vec(losses, rows, &Device::Cpu)?, shape.weights.map(|_| dx)))
}

#[inline(always)]
fn row_loss(logits: &mut [f32], label: usize, shape: &LossShape, weight: Option<f32>) -> f32 {
    let slopes = match shape.softcap {
        Some(cap) => softcap(logits, cap),
        None => Vec::new(),
    };
    let smoothing = shape.smoothing;
    let on_label = 1.0 - smoothing;
    let spread = smoothing / logits.len() as f32;
    let mut expected = on_label * logits[label];
    if spread > 0.0 {
        expected += spread * sum_of([logits], |[logit]| logit);
    }
    let (max, sum) = exponentiate(logits, 1.0);
    if let Some(scale) = weight {
        let (factor, shift) = (scale / sum, scale * spread);
        logits.iter_mut().for_each(|value| *value = *value * factor - shift);
        logits[label] -= scale * on_label;
        logits.iter_mut().zip(&slopes).for_each(|(value, slope)| *value *= slope);
    }
    max - expected + sum.ln()
}
