//! Copies the factors into the order in which tiles read them.
//!
//! # Safety
//! The processor must have `V`, the window must be readable, and `to` must have the room.
#![allow(unsafe_op_in_unsafe_fn)]

use super::vectors::{Vector, transpose_8_by_4};
use super::window::Window;

/// Eight runs of the deepest block, which are transposed together.
const LINES_AHEAD: usize = 200;

/// Lays `b` out in panels two vectors wide, one after another. The last is padded with zeros.
#[inline(always)]
pub(super) unsafe fn pack_block<V: Vector>(b: Window, to: *mut f32) {
    let (width, depth) = (2 * V::LANES, b.rows);
    let place = |row: usize, column: usize| {
        to.add(column / width * width * depth + row * width + column % width)
    };
    // The processor's own prefetching loses track at the end of each run.
    let mut ahead = b.lines();
    (0..LINES_AHEAD).for_each(|_| _ = ahead.fetch_next());
    if !b.is_turned {
        for row in 0..depth {
            for column in (0..b.columns.next_multiple_of(width)).step_by(V::LANES) {
                ahead.fetch_next();
                V::load_first(b.at(row, column), b.columns.saturating_sub(column))
                    .store(place(row, column));
            }
        }
        return;
    }
    for first in (0..b.columns.next_multiple_of(width)).step_by(8) {
        let transposed = if first + 8 <= b.columns { depth / 4 * 4 } else { 0 };
        for row in (0..transposed).step_by(4) {
            _ = ahead.fetch_next() && ahead.fetch_next();
            transpose_8_by_4(b.at(row, first), b.stride, place(row, first), width);
        }
        for row in transposed..depth {
            for column in first..first + 8 {
                *place(row, column) = if column < b.columns { *b.at(row, column) } else { 0.0 };
            }
        }
    }
}

/// Copies each contiguous run of `a`, padded to whole vectors, to a multiple of `stride`.
#[inline(always)]
pub(super) unsafe fn pack_strip<V: Vector>(a: Window, to: *mut f32, stride: usize) {
    if a.is_turned {
        for column in 0..a.columns {
            V::load_first(a.at(0, column), a.rows).store(to.add(column * stride));
        }
        return;
    }
    for row in 0..a.rows {
        for column in (0..a.columns).step_by(V::LANES) {
            V::load_first(a.at(row, column), a.columns - column)
                .store(to.add(row * stride + column));
        }
    }
}
