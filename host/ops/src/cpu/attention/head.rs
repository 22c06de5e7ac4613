//! One head's tiles. A tile of queries is scored against the keys that it can see and no others,
//! so the masked half is skipped and scratch memory is linear in the length.

use std::ops::Range;

use ndarray::{Array2, ArrayView2, ArrayViewMut1, ArrayViewMut2, s};
use rayon::prelude::*;

use crate::cpu::activation::softcap;
use crate::cpu::blocks::{head_of, pieces, rows_of};
use crate::cpu::matmul::{Factor, PART_ALIGNMENT, Reused, Store, Threads, matmul};
use crate::cpu::number::{Number, narrow_in_place, narrowed_rows};
use crate::cpu::simd::{LANES, dot, exp, exponentiate, prefetch, vectorised};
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

/// Those that a head writes in place.
pub(super) struct Gradients<'a, T> {
    pub dq: ArrayViewMut2<'a, T>,
    pub dsinks: ArrayViewMut1<'a, f32>,
}

/// A head's part of the gradients that it shares. Among other heads' columns, the rows of `dk` and
/// `dv` would compete for the same few places in the caches.
pub(super) struct Sums {
    pub dk: Array2<f32>,
    pub dv: Array2<f32>,
    pub dbias: Vec<f32>,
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

/// A query's row in the next tile. Among other heads' columns, the processor does not see it coming.
#[inline(always)]
fn prefetch_next<T>(x: ArrayView2<T>, query: usize) {
    if query + TILE_ROWS < x.nrows() {
        prefetch(x.row(query + TILE_ROWS).to_slice().unwrap_or(&[]));
    }
}

impl<'a, T: Number> Head<'a, T> {
    /// A group is the heads of one sequence that share their keys.
    pub fn new(inputs: &'a Inputs<T>, group: usize, member: usize) -> Self {
        let (shape, [q, k, v]) = (inputs.shape, inputs.qkv.map(ArrayView2::reborrow));
        let (rows, kv_head) = (&shape.sequences[group / shape.kv_heads], group % shape.kv_heads);
        let index = kv_head * shape.heads_per_key() + member;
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

    /// Returns the slopes, or nothing without a soft-cap.
    #[inline(always)]
    fn cap(&self, scores: &mut [f32]) -> Vec<f32> {
        match self.shape.softcap {
            Some(cap) => softcap(scores, cap / self.shape.scale),
            None => Vec::new(),
        }
    }

    /// Turns a query's scores into the numerators of their softmax, which are zero for the keys that
    /// it cannot see. Returns the factor that makes them probabilities, and the sink's probability.
    #[inline(always)]
    fn numerators(&self, tile: &Tile, query: usize, row: &mut [f32]) -> [f32; 2] {
        let (scale, visible) = (self.shape.scale, self.shape.visible(self.rows, query));
        let (start, end) = (visible.start - tile.keys.start, visible.end - tile.keys.start);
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
        [factor, sink * factor]
    }

    fn reused<const N: usize>(&self, factors: [ArrayView2<'a, T>; N]) -> [Reused<'a, T>; N] {
        factors.map(|x| Reused::new(x, self.rows.queries.len().div_ceil(TILE_ROWS)))
    }

    /// They serve every head with these keys.
    pub fn forward_factors(&self) -> [Reused<'a, T>; 2] {
        self.reused([self.k.reversed_axes(), self.v])
    }

    /// They serve every head with these keys.
    pub fn backward_factors(&self) -> [Reused<'a, T>; 3] {
        self.reused([self.k, self.k.reversed_axes(), self.v.reversed_axes()])
    }

    pub fn forward(&self, out: ArrayViewMut2<T>, [turned_k, v]: &[Reused<T>; 2]) {
        let tiles = self.tiles();
        let outputs = pieces(out, 0, tiles.iter().map(|tile| tile.queries.len()));
        tiles.par_iter().zip(outputs).for_each_init(
            || Self::scratch(&tiles),
            |scratch, (tile, out)| {
                let factors = (rows_of(self.q, &tile.queries), turned_k.columns(&tile.keys));
                let (weights, width) =
                    (tile.product(factors, scratch, Threads::One), tile.keys.len());
                vectorised(
                    #[inline(always)]
                    || {
                        self.cap(weights);
                        for (query, row) in tile.queries.clone().zip(weights.chunks_mut(width)) {
                            prefetch_next(self.q, query);
                            let [factor, _] = self.numerators(tile, query, row);
                            row.iter_mut().for_each(|weight| *weight *= factor);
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

    /// `dy` is of all heads and sequences.
    pub fn backward(
        &self,
        dy: ArrayView2<T>,
        mut grads: Gradients<T>,
        [k, turned_k, turned_v]: &[Reused<T>; 3],
        threads: Threads,
    ) -> Sums {
        let dy = head_of(dy, &self.rows.queries, self.index, self.shape.value_dim);
        let tiles = self.tiles();
        let (mut scores, mut dscores) = (Self::scratch(&tiles), Self::scratch(&tiles));
        let [mut dk, mut dv] = [self.k, self.v].map(|x| Array2::zeros(x.dim()));
        let mut dbias = vec![0.0; self.bias.len()];
        for tile in &tiles {
            let Tile { queries, keys } = tile;
            // Apart from other heads' columns, these rows stay in the first-level cache.
            let own = [dy.view(), self.q.view()].map(|x| rows_of(x, queries).to_owned());
            let [own_dy, q] = own.each_ref().map(|x| x.view());
            let scores = tile.product((q, turned_k.columns(keys)), &mut scores, threads);
            let dscores = tile.product((own_dy, turned_v.columns(keys)), &mut dscores, threads);
            self.softmax_backward(tile, dy, scores, dscores, &mut dbias, &mut grads.dsinks);

            let weights = narrowed_rows::<T>(scores, keys.len());
            let dscores = narrowed_rows::<T>(dscores, keys.len());
            let [of_queries, of_keys] = [queries, keys].map(|rows| s![rows.clone(), ..]);
            matmul(dv.slice_mut(of_keys), weights.t(), own_dy, Store::Add, threads);
            matmul(
                grads.dq.slice_mut(of_queries),
                dscores,
                k.rows(keys),
                Store::Overwrite,
                threads,
            );
            matmul(dk.slice_mut(of_keys), dscores.t(), q, Store::Add, threads);
        }
        Sums { dk, dv, dbias }
    }

    /// `weights` start as the scores, and `dscores` as the weights' gradient. Both are left narrowed,
    /// as factors.
    fn softmax_backward(
        &self,
        tile: &Tile,
        dy: ArrayView2<T>,
        weights: &mut [f32],
        dscores: &mut [f32],
        dbias: &mut [f32],
        dsinks: &mut ArrayViewMut1<f32>,
    ) {
        let (scale, width) = (self.shape.scale, tile.keys.len());
        vectorised(
            #[inline(always)]
            || {
                let slopes = self.cap(weights);
                let rows = weights.chunks_mut(width).zip(dscores.chunks_mut(width));
                for (query, (weights, dscores)) in tile.queries.clone().zip(rows) {
                    prefetch_next(self.q, query);
                    let [factor, sunk] = self.numerators(tile, query, weights);
                    prefetch_next(dy, query);
                    let mask = self.mask(query);
                    if let Some(mask) = mask {
                        mask.apply(dscores, tile.keys.start);
                    }
                    let mean = factor * dot(weights, dscores);
                    for (dscore, weight) in dscores.iter_mut().zip(weights.iter_mut()) {
                        *weight *= factor;
                        *dscore = *weight * (*dscore - mean) * scale;
                    }
                    if !dbias.is_empty() {
                        let sums = dbias[self.first_distance(tile, query)..].iter_mut();
                        sums.zip(dscores.iter()).for_each(|(sum, dscore)| *sum += dscore / scale);
                    }
                    let row = query - tile.queries.start;
                    // Other heads write to the same cache lines.
                    if self.sink.is_some() {
                        dsinks[query] = -sunk * mean;
                    }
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
