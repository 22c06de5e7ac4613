//! Tiled attention. A tile of queries is scored against the keys that it can see and no others,
//! so the masked half is skipped and scratch memory is linear in the length.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::matmul::{Store, Threads, matmul};
use super::rows::add_to;
use super::simd::{exponentiate, sum_of, vectorised};
use crate::dropout::RowMask;
use crate::{AttentionShape, SequenceRows};

const TILE_ROWS: usize = 64;

/// One query head of one sequence, with its keys and values.
struct Head<'a> {
    shape: &'a AttentionShape,
    rows: &'a SequenceRows,
    index: usize,
    q: ArrayView2<'a, f32>,
    k: ArrayView2<'a, f32>,
    v: ArrayView2<'a, f32>,
    /// By distance; empty without a bias.
    bias: &'a [f32],
}

/// The bias of each head, by distance.
pub(super) type Biases = [Vec<f32>];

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

fn head_of<'a>(
    x: ArrayView2<'a, f32>,
    rows: &Range<usize>,
    head: usize,
    head_dim: usize,
) -> ArrayView2<'a, f32> {
    x.slice_move(s![rows.clone(), head * head_dim..(head + 1) * head_dim])
}

fn rows_of<'a>(x: ArrayView2<'a, f32>, rows: &Range<usize>) -> ArrayView2<'a, f32> {
    x.slice_move(s![rows.clone(), ..])
}

/// Cuts `x` into pieces of the given sizes along an axis, which tasks can write to at once.
fn pieces(
    mut x: ArrayViewMut2<'_, f32>,
    axis: usize,
    sizes: impl IntoIterator<Item = usize>,
) -> Vec<ArrayViewMut2<'_, f32>> {
    let mut pieces = Vec::new();
    for size in sizes {
        let (piece, rest) = x.split_at(Axis(axis), size);
        pieces.push(piece);
        x = rest;
    }
    pieces
}

/// Cuts `x` by sequence, then each sequence into `count` equal groups of columns.
fn blocks(
    x: ArrayViewMut2<'_, f32>,
    lengths: impl Iterator<Item = usize>,
    count: usize,
) -> Vec<ArrayViewMut2<'_, f32>> {
    let width = x.ncols() / count;
    pieces(x, 0, lengths).into_iter().flat_map(|rows| pieces(rows, 1, vec![width; count])).collect()
}

impl<'a> Head<'a> {
    fn new(
        [q, k, v]: [ArrayView2<'a, f32>; 3],
        shape: &'a AttentionShape,
        biases: &'a Biases,
        sequence: usize,
        index: usize,
    ) -> Self {
        let rows = &shape.sequences[sequence];
        let q = head_of(q, &rows.queries, index, shape.head_dim);
        let [k, v] =
            [k, v].map(|x| head_of(x, &rows.keys, index / shape.heads_per_key(), shape.head_dim));
        Self { shape, rows, index, q, k, v, bias: biases.get(index).map_or(&[], Vec::as_slice) }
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

    /// The softmax of the tile's scores, with zero for the keys that a query cannot see.
    fn probabilities(&self, tile: &Tile) -> Vec<f32> {
        let mut scores = tile.scratch();
        let q = rows_of(self.q, &tile.queries);
        let k = rows_of(self.k, &tile.keys);
        matmul(tile.view(&mut scores), q, k.t(), Store::Overwrite, Threads::One);
        let scale = self.shape.scale;
        vectorised(
            #[inline(always)]
            || {
                for (query, row) in tile.queries.clone().zip(scores.chunks_mut(tile.keys.len())) {
                    let visible = self.shape.visible(self.rows, query);
                    let (start, end) =
                        (visible.start - tile.keys.start, visible.end - tile.keys.start);
                    if !self.bias.is_empty() {
                        let bias = &self.bias[self.first_distance(tile, query)..];
                        row.iter_mut().zip(bias).for_each(|(score, bias)| *score += bias / scale);
                    }
                    row[..start].fill(0.0);
                    row[end..].fill(0.0);
                    let factor = exponentiate(&mut row[start..end], scale).1.recip();
                    row.iter_mut().for_each(|weight| *weight *= factor);
                }
            },
        );
        scores
    }

    fn forward(&self, tile: &Tile, out: ArrayViewMut2<f32>) {
        let mut weights = self.probabilities(tile);
        vectorised(
            #[inline(always)]
            || {
                for (query, row) in tile.queries.clone().zip(weights.chunks_mut(tile.keys.len())) {
                    if let Some(mask) = self.mask(query) {
                        mask.apply(row, tile.keys.start);
                    }
                }
            },
        );
        let v = rows_of(self.v, &tile.keys);
        matmul(out, tile.view(&mut weights).view(), v, Store::Overwrite, Threads::One);
    }

    /// Writes the tile's rows of `dq`, and adds to `dk`, `dv` and `dbias`.
    fn backward(
        &self,
        tile: &Tile,
        dy: ArrayView2<f32>,
        [dq, dk, dv]: [&mut ArrayViewMut2<f32>; 3],
        dbias: &mut [f32],
    ) {
        let dy = rows_of(dy, &tile.queries);
        let q = rows_of(self.q, &tile.queries);
        let k = rows_of(self.k, &tile.keys);
        let v = rows_of(self.v, &tile.keys);
        let mut weights = self.probabilities(tile);
        let mut dscores = tile.scratch();
        matmul(tile.view(&mut dscores), dy, v.t(), Store::Overwrite, Threads::One);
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
                    let mean = sum_of([weights, dscores], |[weight, dweight]| weight * dweight);
                    for (dscore, weight) in dscores.iter_mut().zip(weights.iter()) {
                        *dscore = weight * (*dscore - mean) * scale;
                    }
                    if !dbias.is_empty() {
                        let sums = dbias[self.first_distance(tile, query)..].iter_mut();
                        sums.zip(dscores.iter()).for_each(|(sum, dscore)| *sum += dscore / scale);
                    }
                    if let Some(mask) = mask {
                        mask.apply(weights, tile.keys.start);
                    }
                }
            },
        );
        let weights = tile.view(&mut weights);
        let dscores = tile.view(&mut dscores);
        let queries = s![tile.queries.clone(), ..];
        let keys = s![tile.keys.clone(), ..];
        matmul(dv.slice_mut(keys), weights.t(), dy, Store::Add, Threads::One);
        matmul(dq.slice_mut(queries), dscores.view(), k, Store::Overwrite, Threads::One);
        matmul(dk.slice_mut(keys), dscores.t(), q, Store::Add, Threads::One);
    }
}

pub(super) fn forward(
    out: ArrayViewMut2<f32>,
    qkv: [ArrayView2<f32>; 3],
    shape: &AttentionShape,
    biases: &Biases,
) {
    let outputs = blocks(out, shape.sequences.iter().map(|rows| rows.queries.len()), shape.heads);
    outputs.into_par_iter().enumerate().for_each(|(task, out)| {
        let head = Head::new(
            qkv.map(ArrayView2::reborrow),
            shape,
            biases,
            task / shape.heads,
            task % shape.heads,
        );
        let tiles: Vec<_> = head.tiles().collect();
        let outputs = pieces(out, 0, tiles.iter().map(|tile| tile.queries.len()));
        tiles.par_iter().zip(outputs).for_each(|(tile, out)| head.forward(tile, out));
    });
}

/// Adds to `dk` and `dv`, and returns the gradient of `biases`. One task owns each key head of each
/// sequence, so its sums have a fixed order.
pub(super) fn backward(
    [dq, dk, dv]: [ArrayViewMut2<f32>; 3],
    dy: ArrayView2<f32>,
    qkv: [ArrayView2<f32>; 3],
    shape: &AttentionShape,
    biases: &Biases,
) -> Vec<Vec<f32>> {
    let AttentionShape { kv_heads, head_dim, .. } = *shape;
    let dq = blocks(dq, shape.sequences.iter().map(|rows| rows.queries.len()), kv_heads);
    let [dk, dv] =
        [dk, dv].map(|x| blocks(x, shape.sequences.iter().map(|rows| rows.keys.len()), kv_heads));
    let tasks =
        (dq, dk, dv).into_par_iter().enumerate().flat_map_iter(|(task, (dq, mut dk, mut dv))| {
            let group = pieces(dq, 1, vec![head_dim; shape.heads_per_key()]);
            (task % kv_heads * shape.heads_per_key()..).zip(group).map(move |(index, mut dq)| {
                let head =
                    Head::new(qkv.map(ArrayView2::reborrow), shape, biases, task / kv_heads, index);
                let dy = head_of(dy, &head.rows.queries, index, head_dim);
                let mut dbias = vec![0.0; head.bias.len()];
                for tile in head.tiles() {
                    let grads = [&mut dq.view_mut(), &mut dk.view_mut(), &mut dv.view_mut()];
                    head.backward(&tile, dy, grads, &mut dbias);
                }
                dbias
            })
        });
    let mut dbiases: Vec<_> = tasks.collect();
    for (place, part) in dbiases.split_off(shape.heads).iter().enumerate() {
        add_to(&mut dbiases[place % shape.heads], part);
    }
    dbiases
}
