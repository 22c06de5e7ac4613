//! Attention, with each head of each sequence as a task.

mod head;

use candle_core::{DType, Device, Result, Tensor};
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use self::head::{Head, Inputs, Sums};
use super::TunedCpu;
use super::blocks::{blocks, head_of};
use super::matmul::Threads;
use super::number::Number;
use super::rows::add_to;
use super::simd::vectorised;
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
    let (q, mut sums) = (qkv[0], Vec::new());
    let mut dsinks = Array2::zeros((q.dim(0)?, shape.heads));
    let (numbers, width) = (read::<T>(dy)?, dy.dim(1)?);
    let dq = produce(q.shape(), |dq| {
        let grads = (matrix_mut(dq, q.dim(1)?)?, dsinks.view_mut());
        with_inputs(qkv, shape, |inputs| {
            sums = all_heads_backward(grads, matrix(&numbers, width)?, inputs);
            Ok(())
        })
    })?;
    let (dk, dv, mut dbiases): (_, _, Vec<_>) =
        sums.into_iter().map(|Sums { dk, dv, dbias }| (dk, dv, dbias)).collect();
    for (place, part) in dbiases.split_off(shape.heads).iter().enumerate() {
        add_to(&mut dbiases[place % shape.heads], part);
    }
    let of_bias = |_| Tensor::new(dbiases, &Device::Cpu)?.t()?.contiguous()?.to_dtype(T::DTYPE);
    let (dims, dsinks) = (dsinks.dim(), dsinks.into_raw_vec_and_offset().0);
    let of_sinks = |_| TunedCpu(T::DTYPE).input(dsinks, dims, &Device::Cpu);
    Ok(AttentionGradients {
        qkv: [dq, joined::<T>(dk, qkv[1], shape)?, joined::<T>(dv, qkv[2], shape)?],
        bias: shape.bias.as_ref().map(of_bias).transpose()?,
        sinks: shape.sinks.as_ref().map(of_sinks).transpose()?,
    })
}

/// The gradient of `x`, the keys or the values. The heads that share them are added in their order.
fn joined<T: Number>(
    mut parts: Vec<Array2<f32>>,
    x: &Tensor,
    shape: &AttentionShape,
) -> Result<Tensor> {
    let lengths = shape.sequences.iter().map(|rows| rows.keys.len());
    assert_eq!(lengths.clone().sum::<usize>(), x.dim(0)?, "each key is of one sequence");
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

/// By sequence, and then by head.
fn all_heads_backward<T: Number>(
    (dq, dsinks): (ArrayViewMut2<T>, ArrayViewMut2<f32>),
    dy: ArrayView2<T>,
    inputs: &Inputs<T>,
) -> Vec<Sums> {
    let AttentionShape { heads, value_dim, ref sequences, .. } = *inputs.shape;
    let queries = || sequences.iter().map(|rows| rows.queries.len());
    let (dq, dsinks) = (blocks(dq, queries(), heads), blocks(dsinks, queries(), heads));
    let threads = if dq.len() < rayon::current_num_threads() { Threads::All } else { Threads::One };
    let tasks = (dq, dsinks).into_par_iter().with_max_len(1).enumerate();
    let tasks = tasks.map(|(task, (dq, dsinks))| {
        let (sequence, index) = (task / heads, task % heads);
        let dy = head_of(dy, &sequences[sequence].queries, index, value_dim);
        Head::new(inputs, sequence, index).backward(dy, (dq, dsinks.remove_axis(Axis(1))), threads)
    });
    tasks.collect()
}
