//! Copies the factors into the order in which tiles read them.
//!
//! # Safety
//! The processor must have `W`, the window must be readable, and `to` must have the room.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::vectors::{MOST_LANES, Vector};
use super::window::Window;
use super::words::Words;
use crate::cpu::number::{Number, bf16};

/// Sixteen runs of the deepest block, which are transposed together.
const LINES_AHEAD: usize = 400;

/// Lays `b` out in panels two vectors wide, one after another. The last is padded with zeros.
#[inline(always)]
pub(super) unsafe fn pack_block<W: Words>(b: Window, to: *mut f32) {
    if W::TERMS == 2 || b.is_bf16() { block::<W, bf16>(b, to) } else { block::<W, f32>(b, to) }
}

/// Copies each contiguous run of `a`, padded to whole vectors, to a multiple of `stride`.
#[inline(always)]
pub(super) unsafe fn pack_strip<W: Words>(a: Window, to: *mut f32, stride: usize) {
    match W::TERMS == 2 || a.is_bf16() {
        true => strip::<W, bf16>(a, to, stride),
        false => strip::<W, f32>(a, to, stride),
    }
}

#[inline(always)]
unsafe fn block<W: Words, T: Number>(b: Window, to: *mut f32) {
    let (lanes, words) = (W::Vector::LANES, b.rows.div_ceil(W::TERMS));
    let width = 2 * lanes;
    let place = |word: usize, column: usize| {
        to.add(column / width * width * words + word * width + column % width)
    };
    let columns = (0..b.columns.next_multiple_of(width)).step_by(lanes);
    // The processor's own prefetching loses track at the end of each run.
    let mut ahead = b.lines();
    (0..LINES_AHEAD).for_each(|_| _ = ahead.fetch_next());
    if !b.is_turned {
        for word in 0..words {
            let row = word * W::TERMS;
            for column in columns.clone() {
                ahead.fetch_next();
                let next = (row + 1 < b.rows).then_some(b.at(row + 1, column));
                W::across::<T>(b.at(row, column), next, b.columns.saturating_sub(column))
                    .store(place(word, column));
            }
        }
        return;
    }
    for first in columns {
        for word in (0..words).step_by(lanes) {
            let (row, mut square) = (word * W::TERMS, [W::Vector::splat(0.0); MOST_LANES]);
            for run in 0..lanes {
                let count = if first + run < b.columns { b.rows - row } else { 0 };
                square[run] = W::along::<T>(b.at(row, first + run), count);
            }
            (0..lanes * lanes / MOST_LANES).for_each(|_| _ = ahead.fetch_next());
            W::Vector::transpose(&mut square);
            for step in 0..lanes {
                if word + step < words {
                    square[step].store(place(word + step, first));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn strip<W: Words, T: Number>(a: Window, to: *mut f32, stride: usize) {
    let words = a.columns.div_ceil(W::TERMS);
    if a.is_turned {
        for word in 0..words {
            let column = word * W::TERMS;
            let next = (column + 1 < a.columns).then_some(a.at(0, column + 1));
            W::across::<T>(a.at(0, column), next, a.rows).store(to.add(word * stride));
        }
        return;
    }
    for row in 0..a.rows {
        for word in (0..words).step_by(W::Vector::LANES) {
            let column = word * W::TERMS;
            W::along::<T>(a.at(row, column), a.columns - column).store(to.add(row * stride + word));
        }
    }
}
