//! The head with its losses. Each chunk of logits turns into its own gradient in place.

use candle_core::{Device, Result, Tensor};
use rayon::prelude::*;
use recipec_plan::estimate::cpu_head_rows;

use super::activation::softcap;
use super::matmul::{Store, Threads, matmul};
use super::number::{Number, narrow_in_place, narrowed_rows, with_number};
use super::simd::{exp, exponentiate, largest, sum_of, vectorised};
use super::storage::{matrix, matrix_mut, produce, read, with_scratch, write};
use crate::{HeadLosses, LossShape, Teacher};

pub(super) fn head_loss<T: Number, Weight: Number>(
    x: &Tensor,
    weight: &Tensor,
    shape: &LossShape,
    grad: Option<&Tensor>,
) -> Result<HeadLosses> {
    let ((rows, width), vocab) = (x.dims2()?, weight.dim(0)?);
    let (x, weight) = (read::<T>(x)?, read::<Weight>(weight)?);
    let weight = matrix(&weight, width)?;
    let known = shape.teacher.map_or(0, |teacher| teacher.weight.dims()[0]);
    let chunk_rows = rows.div_ceil(rows.div_ceil(cpu_head_rows([vocab, width], grad.is_some())));
    let mut losses = Vec::with_capacity(rows);
    let mut taught = vec![0.0; chunk_rows * known];
    let gradient_rows = if shape.weights.is_some() { rows } else { 0 };
    let mut by_chunks = |dx: &mut [T], scratch: &mut [f32]| {
        let mut dx = dx.chunks_mut(chunk_rows * width);
        for (x, labels) in x.chunks(chunk_rows * width).zip(shape.labels.chunks(chunk_rows)) {
            let (x, first) = (matrix(x, width)?, losses.len());
            let logits = &mut scratch[..labels.len() * vocab];
            matmul(matrix_mut(logits, vocab)?, x, weight.t(), Store::Overwrite, Threads::All);
            let theirs = teachers_logits::<T>(shape.teacher, first, labels.len(), &mut taught)?;
            let rows = logits.par_chunks_mut(vocab).zip(labels).zip(theirs).enumerate();
            losses.par_extend(rows.map(|(row, ((logits, &label), theirs))| {
                let weight = shape.weights.map(|weights| weights.of_row(first + row));
                vectorised(
                    #[inline(always)]
                    || {
                        let losses = row_losses([logits, theirs], label as usize, shape, weight);
                        narrow_in_place::<T>(logits);
                        losses
                    },
                )
            }));

            let Some(dx) = dx.next() else { continue };
            let dlogits = narrowed_rows::<T>(logits, vocab);
            matmul(matrix_mut(dx, width)?, dlogits, weight, Store::Overwrite, Threads::All);
            if let Some(grad) = grad {
                write::<f32>(grad, |grad| {
                    matmul(matrix_mut(grad, width)?, dlogits.t(), x, Store::Add, Threads::All);
                    Ok(())
                })?;
            }
        }
        Ok(())
    };
    let dx = produce((gradient_rows, width), |dx| {
        with_scratch(chunk_rows * vocab, |scratch| by_chunks(dx, scratch))
    })?;
    let column = |place: usize| {
        Tensor::from_iter(losses.iter().map(|row: &[f32; 2]| row[place]), &Device::Cpu)
    };
    Ok(HeadLosses {
        cross_entropy: column(0)?,
        divergence: shape.teacher.map(|_| column(1)).transpose()?,
        dx: shape.weights.map(|_| dx),
    })
}

/// So many rows from `first` on. Without a teacher they are empty.
fn teachers_logits<'a, T: Number>(
    teacher: Option<Teacher>,
    first: usize,
    rows: usize,
    scratch: &'a mut [f32],
) -> Result<Vec<&'a mut [f32]>> {
    let Some(teacher) = teacher else { return Ok((0..rows).map(|_| Default::default()).collect()) };
    let (known, width) = teacher.weight.dims2()?;
    let x = read::<T>(teacher.x)?;
    let x = matrix(&x[first * width..][..rows * width], width)?;
    let logits = &mut scratch[..rows * known];
    with_number!(Weight of teacher.weight => {
        let weight = read::<Weight>(teacher.weight)?;
        matmul(matrix_mut(logits, known)?, x, matrix(&weight, width)?.t(), Store::Overwrite, Threads::All);
    });
    Ok(logits.chunks_mut(known).collect())
}

/// The cross-entropy and the divergence.
#[inline(always)]
fn row_losses(
    [logits, theirs]: [&mut [f32]; 2],
    label: usize,
    shape: &LossShape,
    weight: Option<f32>,
) -> [f32; 2] {
    let slopes = match shape.softcap {
        Some(cap) => softcap(logits, cap),
        None => Vec::new(),
    };
    let mut taught = Vec::new();
    let mut losses = [0.0; 2];
    if let Some(teacher) = shape.teacher {
        taught = logits.to_vec();
        losses[1] = divergence(&mut taught, theirs, teacher);
    }

    let share = shape.teacher.map_or(0.0, |teacher| teacher.share);
    losses[0] =
        cross_entropy(logits, label, shape.smoothing, weight.map(|weight| weight * (1.0 - share)));
    if let Some(weight) = weight {
        logits.iter_mut().zip(&taught).for_each(|(value, other)| *value += weight * share * other);
        logits.iter_mut().zip(&slopes).for_each(|(value, slope)| *value *= slope);
    }
    losses
}

#[inline(always)]
fn cross_entropy(logits: &mut [f32], label: usize, smoothing: f32, weight: Option<f32>) -> f32 {
    let on_label = 1.0 - smoothing;
    let spread = smoothing / logits.len() as f32;
    let mut expected = on_label * logits[label];
    if spread > 0.0 {
        expected += spread * sum_of([&*logits], |[logit]| logit);
    }
    let (max, sum) = exponentiate(logits, 1.0);
    if let Some(scale) = weight {
        let (factor, shift) = (scale / sum, scale * spread);
        logits.iter_mut().for_each(|value| *value = *value * factor - shift);
        logits[label] -= scale * on_label;
    }
    max - expected + sum.ln()
}

/// `ours` turns into its gradient.
#[inline(always)]
fn divergence(ours: &mut [f32], theirs: &mut [f32], teacher: Teacher) -> f32 {
    if let Some(cap) = teacher.softcap {
        softcap(theirs, cap);
    }
    let (temperature, cooling) = (teacher.temperature, teacher.temperature.recip());
    let (our_max, their_max) = (largest(ours), largest(theirs));
    let gap = sum_of(
        [&*theirs, ours],
        #[inline(always)]
        |[theirs, ours]| {
            exp(cooling * (theirs - their_max)) * ((theirs - their_max) - (ours - our_max))
        },
    );
    let (our_sum, their_sum) = (exponentiate(ours, cooling).1, exponentiate(theirs, cooling).1);

    ours.iter_mut().for_each(|value| *value *= temperature / our_sum);
    ours.iter_mut()
        .zip(theirs)
        .for_each(|(value, target)| *value -= *target * (temperature / their_sum));
    temperature * (gap / their_sum + temperature * (our_sum / their_sum).ln())
}
