//! Rotary positions: turns each number of a head's first half with its partner in the second.

use super::rows::{for_each_row, row};

pub(super) fn rotate(
    out: &mut [f32],
    [x, cos, sin]: [&[f32]; 3],
    width: usize,
    half: usize,
    direction: f32,
) {
    for_each_row(
        out,
        width,
        #[inline(always)]
        |index, out| {
            let (cos, sin) = (row(cos, index, half), row(sin, index, half));
            for (out, x) in out.chunks_mut(2 * half).zip(row(x, index, width).chunks(2 * half)) {
                let ((first, second), (a, b)) = (out.split_at_mut(half), x.split_at(half));
                let pairs =
                    first.iter_mut().zip(second).zip(a.iter().zip(b)).zip(cos.iter().zip(sin));
                for (((first, second), (a, b)), (cos, sin)) in pairs {
                    let sin = sin * direction;
                    (*first, *second) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
        },
    );
}
