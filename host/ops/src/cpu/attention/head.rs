//! One head's tiles. A tile of queries is scored against the keys that it can see and no others,
//! so the masked half is skipped and scratch memory is linear in the length.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut1, ArrayViewMut2, s};
use rayon::prelude::*;

use crate::cpu::activation::softcap;
use crate::cpu::blocks::{head_of, pieces, rows_of};
use crate::cpu::matmul::{Factor, PART_ALIGNMENT, Reused, Store, Threads, matmul};
use crate::cpu::number::{Number, narrow_in_place, narrowed_rows};
use crate::cpu::simd::{LANES, exp, exponentiate, sum_of, vectorised};
use crate::dropout::RowMask;
use crate::{AttentionShape, SequenceRows};

/// Whole strips of a product, and under a causal mask whole vectors of keys.
const TILE_ROWS: usize = 48;

/// One query head of one sequence, with its keys and values.
pub(super) struct Head<'a, T> {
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
pub(super) struct Inputs<'a, T> {
    pub shape: &'a AttentionShape,
    pub qkv: [ArrayView2<'a, T>; 3],
    /// Of each head, by distance.
    pub biases: Vec<Vec<f32>>,
    pub sinks: Vec<f32>,
}

/// A head's own. `dbias` is added to, and the others are written.
pub(super) struct Gradients<'a, T> {
    pub dq: ArrayViewMut2<'a, T>,
    pub dk: ArrayViewMut2<'a, f32>,
    pub dv: ArrayViewMut2<'a, f32>,
    pub dbias: &'a mut [f32],
    pub dsinks: ArrayViewMut1<'a, f32>,
}

struct Softmax<'a> {
    /// Zero for the keys that a query cannot see.
    probabilities: &'a mut [f32],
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
    /// `x · factor`, in `scratch`. `x` has a row for each of its queries.
    fn product<'a, T: Number>(
        &self,
        (x, factor): (ArrayView2<T>, Factor<T>),
        scratch: &'a mut Vec<f32>,
        threads: Threads,
    ) -> &'a mut [f32] {
        let dims = (self.queries.len(), self.keys.len());
        scratch.resize(dims.0 * dims.1, 0.0);
        let out = ArrayViewMut2::from_shape(dims, scratch).expect("it has that size");
        matmul(out, x, factor, Store::Overwrite, threads);
        scratch
    }
}

impl<'a, T: Number> Head<'a, T> {
    pub fn new(inputs: &'a Inputs<T>, sequence: usize, index: usize) -> Self {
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

    fn tiles(&self) -> Vec<Tile> {
        let len = self.rows.queries.len();
        let tile = |start: usize| {
            let queries = start..len.min(start + TILE_ROWS);
            let [first, last] =
                [start, queries.end - 1].map(|query| self.shape.visible(self.rows, query));
            let unit = if len > TILE_ROWS { PART_ALIGNMENT } else { 1 };
            Tile { queries, keys: first.start / unit * unit..last.end }
        };
        (0..len).step_by(TILE_ROWS).map(tile).collect()
    }

    /// For any of these tiles. Growing it would leave holes of many sizes in the heap.
    fn scratch(tiles: &[Tile]) -> Vec<f32> {
        let sizes = tiles.iter().map(|tile| tile.queries.len() * tile.keys.len());
        Vec::with_capacity(sizes.max().unwrap_or(0))
    }

    /// Where the bias of the tile's keys starts, for one query.
    #[inline(always)]
    fn first_distance(&self, tile: &Tile, query: usize) -> usize {
        AttentionShape::first_distance(self.bias.len(), self.rows, query) + tile.keys.start
    }

    fn mask(&self, query: usize) -> Option<RowMask> {
        Some(self.shape.dropout.as_ref()?.mask(self.rows.queries.start + query, self.index))
    }

    fn softmax<'b>(&self, tile: &Tile, scores: &'b mut [f32]) -> Softmax<'b> {
        let scale = self.shape.scale;
        let (mut sunk, mut slopes) = (Vec::new(), Vec::new());
        vectorised(
            #[inline(always)]
            || {
                if let Some(cap) = self.shape.softcap {
                    slopes = softcap(scores, cap / scale);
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

    pub fn forward(&self, out: ArrayViewMut2<T>) {
        let tiles = self.tiles();
        let [turned_k, v] = [self.k.t(), self.v.view()].map(|x| Reused::new(x, tiles.len()));
        let outputs = pieces(out, 0, tiles.iter().map(|tile| tile.queries.len()));
        tiles.par_iter().zip(outputs).for_each_init(
            || Self::scratch(&tiles),
            |scratch, (tile, out)| {
                let factors = (rows_of(self.q, &tile.queries), turned_k.columns(&tile.keys));
                let scores = tile.product(factors, scratch, Threads::One);
                let (weights, width) = (self.softmax(tile, scores).probabilities, tile.keys.len());
                vectorised(
                    #[inline(always)]
                    || {
                        for (query, row) in tile.queries.clone().zip(weights.chunks_mut(width)) {
                            if let Some(mask) = self.mask(query) {
                                mask.apply(row, tile.keys.start);
                            }
                            narrow_in_place::<T>(row);
                        }
                    },
                );
                let weights = narrowed_rows::<T>(weights, width);
                matmul(out, weights, v.rows(&tile.keys), Store::Overwrite, Threads::One);
            },
        );
    }

    pub fn backward(&self, dy: ArrayView2<T>, mut grads: Gradients<T>, threads: Threads) {
        let tiles = self.tiles();
        let [k, turned_k, turned_v] =
            [self.k.view(), self.k.t(), self.v.t()].map(|x| Reused::new(x, tiles.len()));
        let (mut scores, mut dscores) = (Self::scratch(&tiles), Self::scratch(&tiles));
        grads.dk.fill(0.0);
        grads.dv.fill(0.0);
        for tile in &tiles {
            let Tile { queries, keys } = tile;
            // Apart from other heads' columns, these rows stay in the first-level cache.
            let own = [dy.view(), self.q.view()].map(|x| rows_of(x, queries).to_owned());
            let [dy, q] = own.each_ref().map(|x| x.view());
            let scores = tile.product((q, turned_k.columns(keys)), &mut scores, threads);
            let mut softmax = self.softmax(tile, scores);
            let dscores = tile.product((dy, turned_v.columns(keys)), &mut dscores, threads);
            self.softmax_backward(tile, &mut softmax, dscores, &mut grads);

            let weights = narrowed_rows::<T>(softmax.probabilities, keys.len());
            let dscores = narrowed_rows::<T>(dscores, keys.len());
            let [of_queries, of_keys] = [queries, keys].map(|rows| s![rows.clone(), ..]);
            matmul(grads.dv.slice_mut(of_keys), weights.t(), dy, Store::Add, threads);
            matmul(
                grads.dq.slice_mut(of_queries),
                dscores,
                k.rows(keys),
                Store::Overwrite,
                threads,
            );
            matmul(grads.dk.slice_mut(of_keys), dscores.t(), q, Store::Add, threads);
        }
    }

    /// `dscores` starts as the gradient of the weights. Both are left narrowed, as factors.
    fn softmax_backward(
        &self,
        tile: &Tile,
        Softmax { probabilities: weights, sunk, slopes }: &mut Softmax,
        dscores: &mut [f32],
        Gradients { dbias, dsinks, .. }: &mut Gradients<T>,
    ) {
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
    }
}
