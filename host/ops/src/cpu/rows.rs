//! Spreads work on rows over all cores.

use rayon::prelude::*;

use super::number::{Number, convert};
use super::simd::vectorised;

/// Numbers in one task: enough to hide the cost of handing it out.
pub(super) const TASK_NUMBERS: usize = 1 << 14;

pub(super) fn rows_per_task(width: usize) -> usize {
    (TASK_NUMBERS / width).max(1)
}

/// Calls `kernel` with each row's number and the row. Mark it `#[inline(always)]`.
pub(super) fn for_each_row<T: Number>(
    out: &mut [T],
    width: usize,
    kernel: impl Fn(usize, &mut [T]) + Sync,
) {
    let rows = rows_per_task(width);
    out.par_chunks_mut(rows * width).enumerate().for_each(|(task, chunk)| {
        vectorised(
            #[inline(always)]
            || {
                for (index, row) in chunk.chunks_mut(width).enumerate() {
                    kernel(task * rows + index, row);
                }
            },
        );
    });
}

#[inline(always)]
pub(super) fn row<T>(numbers: &[T], index: usize, width: usize) -> &[T] {
    &numbers[index * width..][..width]
}

#[inline(always)]
pub(super) fn add_to<T: Number>(target: &mut [f32], part: &[T]) {
    for (target, part) in target.iter_mut().zip(part) {
        *target += part.wide();
    }
}

/// Adds up what the tasks summed, in their order, so that thread timing cannot change the bits.
pub(super) fn add_partial_sums(total: &mut [f32], partial_sums: &[Vec<f32>]) {
    vectorised(
        #[inline(always)]
        || partial_sums.iter().for_each(|sums| add_to(total, sums)),
    );
}

pub(super) fn add_column_sums<T: Number>(total: &mut [f32], numbers: &[T]) {
    let width = total.len();
    let sum_rows = |chunk: &[T]| {
        let mut sums = vec![0.0; width];
        vectorised(
            #[inline(always)]
            || chunk.chunks(width).for_each(|row| add_to(&mut sums, row)),
        );
        sums
    };
    let partial_sums: Vec<_> =
        numbers.par_chunks(rows_per_task(width).max(32) * width).map(sum_rows).collect();
    add_partial_sums(total, &partial_sums);
}

pub(super) fn convert_all<To: Number, From: Number>(out: &mut [To], numbers: &[From]) {
    for_each_row(
        out,
        TASK_NUMBERS,
        #[inline(always)]
        |task, out| convert(out, &numbers[task * TASK_NUMBERS..]),
    );
}
