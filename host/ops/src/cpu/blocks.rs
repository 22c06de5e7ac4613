//! Cuts matrices into sequences and heads.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};

pub(super) fn head_of<'a, T>(
    x: ArrayView2<'a, T>,
    rows: &Range<usize>,
    head: usize,
    head_dim: usize,
) -> ArrayView2<'a, T> {
    x.slice_move(s![rows.clone(), head * head_dim..(head + 1) * head_dim])
}

pub(super) fn rows_of<'a, T>(x: ArrayView2<'a, T>, rows: &Range<usize>) -> ArrayView2<'a, T> {
    x.slice_move(s![rows.clone(), ..])
}

/// Cuts `x` into pieces of the given sizes along an axis, which tasks can write to at once.
pub(super) fn pieces<T>(
    mut x: ArrayViewMut2<'_, T>,
    axis: usize,
    sizes: impl IntoIterator<Item = usize>,
) -> Vec<ArrayViewMut2<'_, T>> {
    let mut pieces = Vec::new();
    for size in sizes {
        let (piece, rest) = x.split_at(Axis(axis), size);
        pieces.push(piece);
        x = rest;
    }
    pieces
}

/// Cuts `x` by sequence, then each sequence into `count` equal groups of columns.
pub(super) fn blocks<T>(
    x: ArrayViewMut2<'_, T>,
    lengths: impl Iterator<Item = usize>,
    count: usize,
) -> Vec<ArrayViewMut2<'_, T>> {
    let width = x.ncols() / count;
    pieces(x, 0, lengths).into_iter().flat_map(|rows| pieces(rows, 1, vec![width; count])).collect()
}
