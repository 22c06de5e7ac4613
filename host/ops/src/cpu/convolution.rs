//! The causal depthwise convolution. `taps` have a weight for each column, with the earliest first.

use rayon::prelude::*;

use super::rows::{add_partial_sums, for_each_row, row};
use super::simd::vectorised;

const TASK_ROWS: usize = 64;

#[inline(always)]
fn add_product(sums: &mut [f32], a: &[f32], b: &[f32]) {
    for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
        *sum += a * b;
    }
}

pub(super) fn forward(
    out: &mut [f32],
    x: &[f32],
    taps: &[Vec<f32>],
    bias: Option<&[f32]>,
    positions: &[u32],
) {
    let width = taps[0].len();
    for_each_row(
        out,
        width,
        #[inline(always)]
        |index, out| {
            match bias {
                Some(bias) => out.copy_from_slice(bias),
                None => out.fill(0.0),
            }
            for (back, tap) in (0..=positions[index] as usize).zip(taps.iter().rev()) {
                add_product(out, row(x, index - back, width), tap);
            }
        },
    );
}

pub(super) fn backward(dx: &mut [f32], dy: &[f32], taps: &[Vec<f32>], positions: &[u32]) {
    let width = taps[0].len();
    for_each_row(
        dx,
        width,
        #[inline(always)]
        |index, dx| {
            dx.fill(0.0);
            for (ahead, (tap, &position)) in taps.iter().rev().zip(&positions[index..]).enumerate()
            {
                if position as usize >= ahead {
                    add_product(dx, row(dy, index + ahead, width), tap);
                }
            }
        },
    );
}

/// `grad` has a row for each column.
pub(super) fn add_weight_grad(
    grad: &mut [f32],
    dy: &[f32],
    x: &[f32],
    taps: usize,
    positions: &[u32],
) {
    let width = grad.len() / taps;
    let sum_rows = |(task, positions): (usize, &[u32])| {
        let mut sums = vec![0.0; taps * width];
        vectorised(
            #[inline(always)]
            || {
                for (index, &position) in (task * TASK_ROWS..).zip(positions) {
                    for (back, sums) in (0..=position as usize).zip(sums.chunks_mut(width).rev()) {
                        add_product(sums, row(dy, index, width), row(x, index - back, width));
                    }
                }
            },
        );
        sums
    };
    let partial_sums: Vec<_> = positions.par_chunks(TASK_ROWS).enumerate().map(sum_rows).collect();
    let mut by_tap = vec![0.0; taps * width];
    add_partial_sums(&mut by_tap, &partial_sums);
    for (place, grad) in grad.iter_mut().enumerate() {
        *grad += by_tap[place % taps * width + place / taps];
    }
}
