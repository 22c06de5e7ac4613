//! Tiled attention. A tile of queries is scored against the keys that it can see and no others,
//! so the masked half is skipped and scratch memory is linear in the length.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use ndarray::{Array2, ArrayView2, ArrayViewMut1, ArrayViewMut2, s};
use rayon::prelude::*;

use super::TunedCpu;
use super::activation::softcap;
use super::blocks::{blocks, head_of, pieces, rows_of};
use super::matmul::{Store, Threads, matmul};
use super::number::{Number, narrow_in_place, narrowed_rows};
use super::rows::{add_to, for_each_row, row};
use super::simd::{LANES, exp, exponentiate, sum_of, vectorised};
use super::storage::{matrix, matrix_mut, produce, read};
use crate::dropout::RowMask;
use crate::{AttentionGradients, AttentionShape, Kernels, SequenceRows};

const TILE_ROWS: usize = 64;

/// One query head of one sequence, with its keys and values.
struct Head<'a, T> {
    shape: &'a AttentionShape,
    rows: &'a SequenceRows,
    index: usize,
    q: ArrayView2<'a, T>,
    k: ArrayView2<'a, T>,
    v: ArrayView2<'a, T>,
    /// By distance; empty without a bias.
    bias: &'a [f32],
    sink: Option<f32>,
}

/// What all heads are taken from.
struct Inputs<'a, T> {
    shape: &'a AttentionShape,
    qkv: [ArrayView2<'a, T>; 3],
    /// Of each head, by distance.
    biases: Vec<Vec<f32>>,
    sinks: Vec<f32>,
}

struct Softmax {
    /// Zero for the keys that a query cannot see.
    probabilities: Vec<f32>,
    /// For each query, what is left for the sink.
    sunk: Vec<f32>,
    /// Of the soft-cap, if there is one.
    slopes: Vec<f32>,
}

/// Some queries, and the keys that any of them can see.
struct Tile {
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Tile {
    fn scratch(&self) -> Vec<f32> {
        vec![0.0; self.queries.len() * self.keys.len()]
    }

    fn view<'a>(&self, scratch: &'a mut [f32]) -> ArrayViewMut2<'a, f32> {
        ArrayViewMut2::from_shape((self.queries.len(), self.keys.len()), scratch)
            .expect("the scratch space was made for this tile")
    }
}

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

impl<'a, T: Number> Head<'a, T> {
    fn new(inputs: &'a Inputs<T>, sequence: usize, index: usize) -> Self {
        let (shape, [q, k, v]) = (inputs.shape, inputs.qkv.map(ArrayView2::reborrow));
        let rows = &shape.sequences[sequence];
        let kv_head = index / shape.heads_per_key();
        Self {
            shape,
            rows,
            index,
            q: head_of(q, &rows.queries, index, shape.head_dim),
            k: head_of(k, &rows.keys, kv_head, shape.head_dim),
            v: head_of(v, &rows.keys, kv_head, shape.value_dim),
            bias: inputs.biases.get(index).map_or(&[], Vec::as_slice),
            sink: inputs.sinks.get(index).copied(),
        }
    }

    fn tiles(&self) -> impl Iterator<Item = Tile> {
        let len = self.rows.queries.len();
        (0..len).step_by(TILE_ROWS).map(move |start| {
            let queries = start..len.min(start + TILE_ROWS);
            let [first, last] =
                [start, queries.end - 1].map(|query| self.shape.visible(self.rows, query));
            Tile { queries, keys: first.start..last.end }
        })
    }

    /// Where the bias of the tile's keys starts, for one query.
    #[inline(always)]
    fn first_distance(&self, tile: &Tile, query: usize) -> usize {
        AttentionShape::first_distance(self.bias.len(), self.rows, query) + tile.keys.start
    }

    fn mask(&self, query: usize) -> Option<RowMask> {
        Some(self.shape.dropout.as_ref()?.mask(self.rows.queries.start + query, self.index))
    }

    fn softmax(&self, tile: &Tile, threads: Threads) -> Softmax {
        let mut scores = tile.scratch();
        let q = rows_of(self.q, &tile.queries);
        let k = rows_of(self.k, &tile.keys);
        matmul(tile.view(&mut scores), q, k.t(), Store::Overwrite, threads);
        let scale = self.shape.scale;
        let (mut sunk, mut slopes) = (Vec::new(), Vec::new());
        vectorised(
            #[inline(always)]
            || {
                if let Some(cap) = self.shape.softcap {
                    slopes = softcap(&mut scores, cap / scale);
                }
                for (query, row) in tile.queries.clone().zip(scores.chunks_mut(tile.keys.len())) {
                    let visible = self.shape.visible(self.rows, query);
                    let (start, end) =
                        (visible.start - tile.keys.start, visible.end - tile.keys.start);
                    if !self.bias.is_empty() {
                        let bias = &self.bias[self.first_distance(tile, query)..];
                        row.iter_mut().zip(bias).for_each(|(score, bias)| *score += bias / scale);
                    }
                    row[..start].fill(0.0);
                    // Whole vectors are quicker than a tail of single numbers.
                    let padded = row.len().min(start + (end - start).next_multiple_of(LANES));
                    row[end..padded].fill(f32::NEG_INFINITY);
                    row[padded..].fill(0.0);
                    let (max, sum) = exponentiate(&mut row[start..padded], scale);
                    let sink = self.sink.map_or(0.0, |sink| exp(sink - scale * max));
                    let factor = (sum + sink).recip();
                    sunk.push(sink * factor);
                    row.iter_mut().for_each(|weight| *weight *= factor);
                }
            },
        );
        Softmax { probabilities: scores, sunk, slopes }
    }

    fn forward(&self, tile: &Tile, out: ArrayViewMut2<T>) {
        let mut weights = self.softmax(tile, Threads::One).probabilities;
        vectorised(
            #[inline(always)]
            || {
                for (query, row) in tile.queries.clone().zip(weights.chunks_mut(tile.keys.len())) {
                    if let Some(mask) = self.mask(query) {
                        mask.apply(row, tile.keys.start);
                    }
                    narrow_in_place::<T>(row);
                }
            },
        );
        let v = rows_of(self.v, &tile.keys);
        matmul(
            out,
            narrowed_rows::<T>(&weights, tile.keys.len()),
            v,
            Store::Overwrite,
            Threads::One,
        );
    }

    /// Writes the tile's rows of `dq` and `dsinks`, and adds to `dk`, `dv` and `dbias`.
    fn backward(
        &self,
        tile: &Tile,
        dy: ArrayView2<T>,
        (dq, [dk, dv]): (&mut ArrayViewMut2<T>, [&mut ArrayViewMut2<f32>; 2]),
        dbias: &mut [f32],
        mut dsinks: ArrayViewMut1<f32>,
        threads: Threads,
    ) {
        let dy = rows_of(dy, &tile.queries);
        let q = rows_of(self.q, &tile.queries);
        let k = rows_of(self.k, &tile.keys);
        let v = rows_of(self.v, &tile.keys);
        let Softmax { probabilities: mut weights, sunk, slopes } = self.softmax(tile, threads);
        let mut dscores = tile.scratch();
        matmul(tile.view(&mut dscores), dy, v.t(), Store::Overwrite, threads);
        let (scale, width) = (self.shape.scale, tile.keys.len());
        vectorised(
            #[inline(always)]
            || {
                let rows = weights.chunks_mut(width).zip(dscores.chunks_mut(width));
                for (query, (weights, dscores)) in tile.queries.clone().zip(rows) {
                    let mask = self.mask(query);
                    if let Some(mask) = mask {
                        mask.apply(dscores, tile.keys.start);
                    }
                    let mean = sum_of([&*weights, dscores], |[weight, dweight]| weight * dweight);
                    for (dscore, weight) in dscores.iter_mut().zip(weights.iter()) {
                        *dscore = weight * (*dscore - mean) * scale;
                    }
                    if !dbias.is_empty() {
                        let sums = dbias[self.first_distance(tile, query)..].iter_mut();
                        sums.zip(dscores.iter()).for_each(|(sum, dscore)| *sum += dscore / scale);
                    }
                    let row = query - tile.queries.start;
                    dsinks[query] = -sunk[row] * mean;
                    let slopes = slopes.get(row * width..).unwrap_or_default();
                    dscores.iter_mut().zip(slopes).for_each(|(dscore, slope)| *dscore *= slope);
                    if let Some(mask) = mask {
                        mask.apply(weights, tile.keys.start);
                    }
                    narrow_in_place::<T>(weights);
                    narrow_in_place::<T>(dscores);
                }
            },
        );
        let weights = narrowed_rows::<T>(&weights, width);
        let dscores = narrowed_rows::<T>(&dscores, width);
        let queries = s![tile.queries.clone(), ..];
        let keys = s![tile.keys.clone(), ..];
        matmul(dv.slice_mut(keys), weights.t(), dy, Store::Add, threads);
        matmul(dq.slice_mut(queries), dscores.view(), k, Store::Overwrite, threads);
        matmul(dk.slice_mut(keys), dscores.t(), q, Store::Add, threads);
    }
}

pub(super) fn forward<T: Number>(qkv: [&Tensor; 3], shape: &AttentionShape) -> Result<Tensor> {
    let width = shape.heads * shape.value_dim;
    let attend = |inputs: &Inputs<T>, out: &mut [T]| {
        let lengths = shape.sequences.iter().map(|rows| rows.queries.len());
        let outputs = blocks(matrix_mut(out, width)?, lengths, shape.heads);
        outputs.into_par_iter().enumerate().for_each(|(task, out)| {
            let head = Head::new(inputs, task / shape.heads, task % shape.heads);
            let tiles: Vec<_> = head.tiles().collect();
            let outputs = pieces(out, 0, tiles.iter().map(|tile| tile.queries.len()));
            tiles.par_iter().zip(outputs).for_each(|(tile, out)| head.forward(tile, out));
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
    let tasks = tasks.map(|(task, (mut dq, mut dk, mut dv, mut dsinks))| {
        let head = Head::new(inputs, task / heads, task % heads);
        let dy = head_of(dy, &head.rows.queries, head.index, value_dim);
        let mut dbias = vec![0.0; head.bias.len()];
        for tile in head.tiles() {
            let grads = (&mut dq.view_mut(), [&mut dk.view_mut(), &mut dv.view_mut()]);
            head.backward(&tile, dy, grads, &mut dbias, dsinks.column_mut(0), threads);
        }
        dbias
    });
    let mut dbiases: Vec<_> = tasks.collect();
    for (place, part) in dbiases.split_off(heads).iter().enumerate() {
        add_to(&mut dbiases[place % heads], part);
    }
    dbiases
}
