//! Attention, with each head of each sequence as a task.

mod head;

use std::iter::repeat_n;

use candle_core::{DType, Device, Result, Tensor};
use ndarray::{Array2, ArrayView2, ArrayViewMut2};
use rayon::prelude::*;

use self::head::{Gradients, Head, Inputs};
use super::TunedCpu;
use super::blocks::{blocks, head_of, pieces};
use super::matmul::Threads;
use super::number::Number;
use super::rows::add_to;
use super::simd::vectorised;
use super::storage::{matrix, matrix_mut, produce, read, with_scratch};
use crate::{AttentionGradients, AttentionShape, Kernels};

fn with_inputs<T: Number, R>(
    [q, k, v]: [&Tensor; 3],
    shape: &AttentionShape,
    work: impl FnOnce(&Inputs<T>) -> Result<R>,
) -> Result<R> {
    let numbers = [read(q)?, read(k)?, read(v)?];
    work(&Inputs {
        shape,
        qkv: [
            matrix(&numbers[0], q.dim(1)?)?,
            matrix(&numbers[1], k.dim(1)?)?,
            matrix(&numbers[2], v.dim(1)?)?,
        ],
        biases: shape
            .bias
            .as_ref()
            .map_or(Ok(Vec::new()), |bias| bias.to_dtype(DType::F32)?.t()?.to_vec2())?,
        sinks: shape
            .sinks
            .as_ref()
            .map_or(Ok(Vec::new()), |sinks| sinks.to_dtype(DType::F32)?.to_vec1())?,
    })
}

pub(super) fn forward<T: Number>(qkv: [&Tensor; 3], shape: &AttentionShape) -> Result<Tensor> {
    let width = shape.heads * shape.value_dim;
    let attend = |inputs: &Inputs<T>, out: &mut [T]| {
        let lengths = shape.sequences.iter().map(|rows| rows.queries.len());
        let outputs = blocks(matrix_mut(out, width)?, lengths, shape.heads);
        outputs.into_par_iter().enumerate().for_each(|(task, out)| {
            Head::new(inputs, task / shape.heads, task % shape.heads).forward(out);
        });
        Ok(())
    };
    with_inputs(qkv, shape, |inputs| produce((qkv[0].dim(0)?, width), |out| attend(inputs, out)))
}

pub(super) fn backward<T: Number>(
    dy: &Tensor,
    qkv: [&Tensor; 3],
    shape: &AttentionShape,
) -> Result<AttentionGradients> {
    let [q, k, v] = qkv;
    let mut dsinks = Array2::zeros((q.dim(0)?, shape.heads));
    let mut dbiases = Vec::new();
    let (numbers, width) = (read::<T>(dy)?, dy.dim(1)?);
    let rows = k.dim(0)? * shape.heads;
    let (dq, [dk, dv]) = with_scratch(rows * (shape.head_dim + shape.value_dim), |sums| {
        let (dk, dv) = sums.split_at_mut(rows * shape.head_dim);
        let mut sums = [by_head(dk, shape.head_dim, shape)?, by_head(dv, shape.value_dim, shape)?];
        let dq = produce(q.shape(), |dq| {
            let grads = (matrix_mut(dq, q.dim(1)?)?, dsinks.view_mut());
            with_inputs(qkv, shape, |inputs| {
                dbiases = all_heads_backward(grads, &mut sums, matrix(&numbers, width)?, inputs);
                Ok(())
            })
        })?;
        let [dk, dv] = sums;
        Ok((dq, [joined::<T>(dk, k, shape)?, joined::<T>(dv, v, shape)?]))
    })?;
    let of_bias = |_| Tensor::new(dbiases, &Device::Cpu)?.t()?.contiguous()?.to_dtype(T::DTYPE);
    let (dims, dsinks) = (dsinks.dim(), dsinks.into_raw_vec_and_offset().0);
    let of_sinks = |_| TunedCpu(T::DTYPE).input(dsinks, dims, &Device::Cpu);
    Ok(AttentionGradients {
        qkv: [dq, dk, dv],
        bias: shape.bias.as_ref().map(of_bias).transpose()?,
        sinks: shape.sinks.as_ref().map(of_sinks).transpose()?,
    })
}

/// For each query head of each sequence, a row for each key. Among other heads' columns, these rows
/// would compete for the same few places in the caches.
fn by_head<'a>(
    sums: &'a mut [f32],
    size: usize,
    shape: &AttentionShape,
) -> Result<Vec<ArrayViewMut2<'a, f32>>> {
    let lengths = shape.sequences.iter().flat_map(|rows| repeat_n(rows.keys.len(), shape.heads));
    assert_eq!(lengths.clone().sum::<usize>() * size, sums.len(), "each key is of one sequence");
    Ok(pieces(matrix_mut(sums, size)?, 0, lengths))
}

/// The gradient of `x`, the keys or the values. The heads that share them are added in their order.
fn joined<T: Number>(
    mut parts: Vec<ArrayViewMut2<f32>>,
    x: &Tensor,
    shape: &AttentionShape,
) -> Result<Tensor> {
    let lengths = shape.sequences.iter().map(|rows| rows.keys.len());
    produce::<T>(x.shape(), |out| {
        let outputs = blocks(matrix_mut(out, x.dim(1)?)?, lengths, shape.kv_heads);
        parts.par_chunks_mut(shape.heads_per_key()).zip(outputs).for_each(|(group, mut out)| {
            let [sum, others @ ..] = group else { return };
            others.iter().for_each(|other| *sum += other);
            vectorised(
                #[inline(always)]
                || out.zip_mut_with(sum, |out, sum| *out = T::rounded(*sum)),
            );
        });
        Ok(())
    })
}

/// Returns the gradient of the biases.
fn all_heads_backward<T: Number>(
    (dq, dsinks): (ArrayViewMut2<T>, ArrayViewMut2<f32>),
    [dk, dv]: &mut [Vec<ArrayViewMut2<f32>>; 2],
    dy: ArrayView2<T>,
    inputs: &Inputs<T>,
) -> Vec<Vec<f32>> {
    let AttentionShape { heads, value_dim, ref sequences, .. } = *inputs.shape;
    let queries = || sequences.iter().map(|rows| rows.queries.len());
    let (dq, dsinks) = (blocks(dq, queries(), heads), blocks(dsinks, queries(), heads));
    let threads = if dq.len() < rayon::current_num_threads() { Threads::All } else { Threads::One };
    let tasks = (dq, dk, dv, dsinks).into_par_iter().with_max_len(1).enumerate();
    let tasks = tasks.map(|(task, (mut dq, dk, dv, mut dsinks))| {
        let (sequence, index) = (task / heads, task % heads);
        let dy = head_of(dy, &sequences[sequence].queries, index, value_dim);
        let mut dbias = vec![0.0; inputs.biases.get(index).map_or(0, Vec::len)];
        let (dq, dk, dv) = (dq.view_mut(), dk.view_mut(), dv.view_mut());
        let grads = Gradients { dq, dk, dv, dbias: &mut dbias, dsinks: dsinks.column_mut(0) };
        Head::new(inputs, sequence, index).backward(dy, grads, threads);
        dbias
    });
    let mut dbiases: Vec<_> = tasks.collect();
    for (place, part) in dbiases.split_off(heads).iter().enumerate() {
        add_to(&mut dbiases[place % heads], part);
    }
    dbiases
}
