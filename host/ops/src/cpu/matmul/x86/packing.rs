//! Copies the factors into the order in which tiles read them.
//!
//! # Safety
//! The processor must have `W`, the window must be readable, and `to` must have the room.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::vectors::{MOST_LANES, Vector};
use super::window::{LINE_BYTES, Window, prefetch};
use super::words::Words;
use crate::cpu::number::{Number, bf16};

/// Sixteen runs of the deepest block, which are transposed together.
const TURNED_LINES_AHEAD: usize = 400;
const LINES_AHEAD: usize = 64;

/// Where a packed factor lies.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub start: *const f32,
    /// From one panel to the next.
    pub stride: usize,
}

// SAFETY: it is only an address, and whoever goes through it answers for that.
unsafe impl Sync for Panels {}

impl Panels {
    /// With a word to spare, or panels of 256 words would compete for the same places in the cache.
    #[inline(always)]
    pub fn stride_for(words: usize, width: usize) -> usize {
        (words + 1) * width
    }

    pub fn at(start: *const f32, words: usize, width: usize) -> Self {
        Self { start, stride: Self::stride_for(words, width) }
    }

    /// The numbers that `pack_block` needs room for.
    pub fn room(words: usize, columns: usize, width: usize) -> usize {
        columns.div_ceil(width) * Self::stride_for(words, width)
    }

    /// `column` is the first of a panel.
    #[inline(always)]
    pub fn from(self, word: usize, column: usize, width: usize) -> Self {
        Self { start: self.start.wrapping_add(column / width * self.stride + word * width), ..self }
    }
}

/// Lays `b` out in panels two vectors wide, one after another. The last is padded with zeros.
#[inline(always)]
pub(super) unsafe fn pack_block<W: Words>(b: Window, to: *mut f32) {
    if W::TERMS == 2 || b.is_bf16() { block::<W, bf16>(b, to) } else { block::<W, f32>(b, to) }
}

/// Copies each row of `a`, padded to whole vectors, to a multiple of `stride`.
#[inline(always)]
pub(super) unsafe fn pack_band<W: Words>(a: Window, to: *mut f32, stride: usize) {
    match W::TERMS == 2 || a.is_bf16() {
        true => band::<W, bf16>(a, to, stride),
        false => band::<W, f32>(a, to, stride),
    }
}

/// Lays a turned `a` of up to `ROWS` rows out in strips. `layout` is their rows, and the numbers before
/// a vector for each row above it.
#[inline(always)]
pub(super) unsafe fn pack_turned_band<W: Words, const ROWS: usize>(
    a: Window,
    to: *mut f32,
    layout: [usize; 2],
) {
    match W::TERMS == 2 || a.is_bf16() {
        true => turned_band::<W, bf16, ROWS>(a, to, layout),
        false => turned_band::<W, f32, ROWS>(a, to, layout),
    }
}

#[inline(always)]
unsafe fn block<W: Words, T: Number>(b: Window, to: *mut f32) {
    let (lanes, words) = (W::Vector::LANES, b.rows.div_ceil(W::TERMS));
    let (width, size) = (2 * lanes, size_of::<T>());
    let stride = Panels::stride_for(words, width);
    // The processor's own prefetching loses track at the end of each run.
    let mut ahead = b.lines();
    ahead.fetch(if b.is_turned { TURNED_LINES_AHEAD } else { LINES_AHEAD });
    if !b.is_turned {
        let distance = (LINES_AHEAD * LINE_BYTES).div_ceil(b.columns * size) * b.stride;
        for word in 0..words {
            let (mut from, mut to) =
                (b.at(0, 0).add(word * W::TERMS * b.stride), to.add(word * width));
            let next = ((word + 1) * W::TERMS <= b.rows).then_some(b.stride);
            // A count that is constant needs no mask.
            for _ in 0..b.columns / width {
                for term in 0..W::TERMS {
                    for offset in (0..width * size).step_by(LINE_BYTES) {
                        prefetch(from.wrapping_add(distance + term * b.stride + offset));
                    }
                }
                W::across::<T>(from, next, lanes).store(to);
                W::across::<T>(from.add(lanes * size), next, lanes).store(to.add(lanes));
                (from, to) = (from.wrapping_add(width * size), to.wrapping_add(stride));
            }
            if let rest @ 1.. = b.columns % width {
                W::across::<T>(from, next, rest).store(to);
                W::across::<T>(from.wrapping_add(lanes * size), next, rest.saturating_sub(lanes))
                    .store(to.add(lanes));
            }
        }
        return;
    }
    for first in (0..b.columns.next_multiple_of(width)).step_by(lanes) {
        let (panel, runs) =
            (to.add(first / width * stride + first % width), b.columns.saturating_sub(first));
        for word in (0..words).step_by(lanes) {
            let (from, to, terms) =
                (b.at(word * W::TERMS, first), panel.add(word * width), b.rows - word * W::TERMS);
            ahead.fetch(lanes * lanes * size * W::TERMS / LINE_BYTES);
            match runs >= lanes && terms >= lanes * W::TERMS {
                true => square::<W, T>(from, b.stride, [lanes, lanes * W::TERMS], to),
                false => square::<W, T>(from, b.stride, [runs, terms], to),
            }
        }
    }
}

/// Turns up to a vector of each of so many runs into the rows of a panel.
#[inline(always)]
unsafe fn square<W: Words, T: Number>(
    from: *const u8,
    stride: usize,
    [runs, terms]: [usize; 2],
    to: *mut f32,
) {
    let (lanes, mut square) = (W::Vector::LANES, [W::Vector::splat(0.0); MOST_LANES]);
    for run in 0..lanes {
        square[run] =
            W::along::<T>(from.wrapping_add(run * stride), if run < runs { terms } else { 0 });
    }
    W::Vector::transpose(&mut square);
    for word in 0..lanes {
        if word * W::TERMS < terms {
            square[word].store(to.add(word * 2 * lanes));
        }
    }
}

#[inline(always)]
unsafe fn turned_band<W: Words, T: Number, const ROWS: usize>(
    a: Window,
    to: *mut f32,
    [strip_rows, pitch]: [usize; 2],
) {
    let lanes = W::Vector::LANES;
    const { assert!(ROWS.is_multiple_of(MOST_LANES)) };
    for word in 0..a.columns.div_ceil(W::TERMS) {
        let (from, to) = (a.run(word * W::TERMS), to.add(word * strip_rows));
        let next = ((word + 1) * W::TERMS <= a.columns).then_some(a.stride);
        for first in (0..ROWS).step_by(lanes.min(strip_rows)) {
            let count = if a.rows == ROWS { ROWS - first } else { a.rows.saturating_sub(first) };
            let from = from.wrapping_add(first * size_of::<T>());
            W::across::<T>(from, next, count).store(to.add(first * pitch));
        }
    }
}

#[inline(always)]
unsafe fn band<W: Words, T: Number>(a: Window, to: *mut f32, stride: usize) {
    let (lanes, from) = (W::Vector::LANES, a.at(0, 0));
    let terms = lanes * W::TERMS;
    let (whole, step) = (a.columns / terms, terms * size_of::<T>());
    for row in 0..a.rows {
        let (from, to) = (from.add(row * a.stride), to.add(row * stride));
        for vector in 0..whole {
            W::along::<T>(from.add(vector * step), terms).store(to.add(vector * lanes));
        }
        if let rest @ 1.. = a.columns % terms {
            W::along::<T>(from.add(whole * step), rest).store(to.add(whole * lanes));
        }
    }
}
