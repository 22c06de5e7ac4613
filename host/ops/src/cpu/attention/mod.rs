//! Attention, with each head of each sequence as a task. Heads that share keys pack them once.

mod head;

use candle_core::{DType, Device, Result, Tensor};
use ndarray::{Array2, ArrayView2, ArrayViewMut2};
use rayon::prelude::*;

use self::head::{Gradients, Head, Inputs};
use super::TunedCpu;
use super::blocks::blocks;
use super::matmul::Threads;
use super::number::Number;
use super::rows::add_to;
use super::simd::vectorised;
use super::storage::{matrix, matrix_mut, produce, produce_all, read};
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
        let mut outputs = blocks(matrix_mut(out, width)?, lengths, shape.heads);
        outputs.par_chunks_mut(shape.heads_per_key()).enumerate().for_each(|(group, outputs)| {
            let factors = Head::new(inputs, group, 0).forward_factors();
            outputs.par_iter_mut().enumerate().for_each(|(member, out)| {
                Head::new(inputs, group, member).forward(out.view_mut(), &factors);
            });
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
    let [dq, dk, dv] = produce_all([q, k, v].map(Tensor::shape), |[dq, dk, dv]| {
        let dqkv =
            [matrix_mut(dq, q.dim(1)?)?, matrix_mut(dk, k.dim(1)?)?, matrix_mut(dv, v.dim(1)?)?];
        with_inputs(qkv, shape, |inputs| {
            dbiases = all_heads_backward(dqkv, dsinks.view_mut(), matrix(&numbers, width)?, inputs);
            Ok(())
        })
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

/// Returns the gradient of the biases.
fn all_heads_backward<T: Number>(
    [dq, dk, dv]: [ArrayViewMut2<T>; 3],
    dsinks: ArrayViewMut2<f32>,
    dy: ArrayView2<T>,
    inputs: &Inputs<T>,
) -> Vec<Vec<f32>> {
    let AttentionShape { heads, kv_heads, ref sequences, .. } = *inputs.shape;
    let queries = || sequences.iter().map(|rows| rows.queries.len());
    let keys = || sequences.iter().map(|rows| rows.keys.len());
    assert_eq!(keys().sum::<usize>(), dk.nrows(), "each key is of one sequence");
    let (mut dq, mut dsinks) = (blocks(dq, queries(), heads), blocks(dsinks, queries(), heads));
    let (dk, dv) = (blocks(dk, keys(), kv_heads), blocks(dv, keys(), kv_heads));
    let threads = if dq.len() < rayon::current_num_threads() { Threads::All } else { Threads::One };
    let members = inputs.shape.heads_per_key();
    let groups = (dq.par_chunks_mut(members), dsinks.par_chunks_mut(members), dk, dv);
    let groups = groups.into_par_iter().with_max_len(1).enumerate();
    let dbiases = groups.flat_map_iter(|(group, (dq, dsinks, dk, dv))| {
        let factors = Head::new(inputs, group, 0).backward_factors();
        let tasks = (dq, dsinks).into_par_iter().with_max_len(1).enumerate();
        let tasks = tasks.map(|(member, (dq, dsinks))| {
            let grads = Gradients { dq: dq.view_mut(), dsinks: dsinks.column_mut(0) };
            Head::new(inputs, group, member).backward(dy, grads, &factors, threads)
        });
        let mut sums: Vec<_> = tasks.collect();
        join(dk, sums.iter_mut().map(|sums| &mut sums.dk));
        join(dv, sums.iter_mut().map(|sums| &mut sums.dv));
        Vec::from_iter(sums.into_iter().map(|sums| sums.dbias))
    });
    let mut dbiases: Vec<_> = dbiases.collect();
    for (place, part) in dbiases.split_off(heads).iter().enumerate() {
        add_to(&mut dbiases[place % heads], part);
    }
    dbiases
}

/// Adds the heads' parts in their order, while they are still in the caches.
fn join<'a, T: Number>(
    mut out: ArrayViewMut2<T>,
    mut parts: impl Iterator<Item = &'a mut Array2<f32>>,
) {
    let sum = parts.next().expect("a group has a head");
    parts.for_each(|part| *sum += &*part);
    vectorised(
        #[inline(always)]
        || out.zip_mut_with(sum, |out, sum| *out = T::rounded(*sum)),
    );
}
