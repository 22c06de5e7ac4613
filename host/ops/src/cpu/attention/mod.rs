//! Attention, with each head of each sequence as a task.

mod head;

use candle_core::{DType, Device, Result, Tensor};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use self::head::{Gradients, Head, Inputs};
use super::TunedCpu;
use super::blocks::{blocks, head_of};
use super::matmul::Threads;
use super::number::Number;
use super::rows::{add_to, for_each_row, row};
use super::storage::{matrix, matrix_mut, produce, read};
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
    let (q, keys) = (qkv[0], qkv[1].dim(0)?);
    let sizes = [shape.head_dim, shape.value_dim];
    let [mut dk, mut dv] = sizes.map(|size| Array2::zeros((keys, shape.heads * size)));
    let mut dsinks = Array2::zeros((q.dim(0)?, shape.heads));
    let mut dbiases = Vec::new();
    let (numbers, width) = (read::<T>(dy)?, dy.dim(1)?);
    let dq = produce(q.shape(), |dq| {
        let grads = (matrix_mut(dq, q.dim(1)?)?, [dk.view_mut(), dv.view_mut(), dsinks.view_mut()]);
        with_inputs(qkv, shape, |inputs| {
            dbiases = all_heads_backward(grads, matrix(&numbers, width)?, inputs);
            Ok(())
        })
    })?;
    let summed = |x, size| sums_of_groups::<T>(x, shape.heads_per_key(), size);
    let of_bias = |_| Tensor::new(dbiases, &Device::Cpu)?.t()?.contiguous()?.to_dtype(T::DTYPE);
    Ok(AttentionGradients {
        qkv: [dq, summed(dk, sizes[0])?, summed(dv, sizes[1])?],
        bias: shape.bias.as_ref().map(of_bias).transpose()?,
        sinks: shape.sinks.as_ref().map(|_| sums_of_groups::<T>(dsinks, 1, 1)).transpose()?,
    })
}

/// Adds up each `count` neighbouring heads of `size` columns, in their order.
fn sums_of_groups<T: Number>(x: Array2<f32>, count: usize, size: usize) -> Result<Tensor> {
    let (dims, mut numbers) = ((x.nrows(), x.ncols() / count), x.into_raw_vec_and_offset().0);
    if count > 1 {
        let mut sums = vec![0.0; dims.0 * dims.1];
        for_each_row(
            &mut sums,
            size,
            #[inline(always)]
            |group, sum| {
                row(&numbers, group, count * size).chunks(size).for_each(|head| add_to(sum, head))
            },
        );
        numbers = sums;
    }
    TunedCpu(T::DTYPE).input(numbers, dims, &Device::Cpu)
}

/// Adds to `dk` and `dv`, and returns the gradient of the biases. Each query head has columns of its
/// own in them, so that it can be a task.
fn all_heads_backward<T: Number>(
    (dq, [dk, dv, dsinks]): (ArrayViewMut2<T>, [ArrayViewMut2<f32>; 3]),
    dy: ArrayView2<T>,
    inputs: &Inputs<T>,
) -> Vec<Vec<f32>> {
    let AttentionShape { heads, value_dim, ref sequences, .. } = *inputs.shape;
    let queries = || sequences.iter().map(|rows| rows.queries.len());
    let (dq, dsinks) = (blocks(dq, queries(), heads), blocks(dsinks, queries(), heads));
    let [dk, dv] = [dk, dv].map(|x| blocks(x, sequences.iter().map(|rows| rows.keys.len()), heads));
    let threads = if dq.len() < rayon::current_num_threads() { Threads::All } else { Threads::One };
    let tasks = (dq, dk, dv, dsinks).into_par_iter().with_max_len(1).enumerate();
    let tasks = tasks.map(|(task, (dq, dk, dv, dsinks))| {
        let (sequence, index) = (task / heads, task % heads);
        let dy = head_of(dy, &sequences[sequence].queries, index, value_dim);
        let mut dbias = vec![0.0; inputs.biases.get(index).map_or(0, Vec::len)];
        let dsinks = dsinks.remove_axis(Axis(1));
        let grads = Gradients { dq, dk, dv, dbias: &mut dbias, dsinks };
        Head::new(inputs, sequence, index).backward(dy, grads, threads);
        dbias
    });
    let mut dbiases: Vec<_> = tasks.collect();
    for (place, part) in dbiases.split_off(heads).iter().enumerate() {
        add_to(&mut dbiases[place % heads], part);
    }
    dbiases
}
