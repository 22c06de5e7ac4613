//! Rotary positions: turns pairs of each head's numbers.

use super::number::Number;
use super::rows::{for_each_row, row};
use crate::Rotation;

pub(super) fn rotate<T: Number>(
    out: &mut [T],
    x: &[T],
    width: usize,
    rotation: &Rotation,
    direction: f32,
) {
    let half = rotation.frequencies.len();
    let [cos, sin] = rotation.tables();
    for_each_row(
        out,
        width,
        #[inline(always)]
        |index, out| {
            let angles = || row(cos, index, half).iter().zip(row(sin, index, half));
            let turned = |a: T, b: T, (cos, sin): (&f32, &f32)| {
                let (a, b, sin) = (a.wide(), b.wide(), sin * direction);
                (T::rounded(a * cos - b * sin), T::rounded(b * cos + a * sin))
            };
            let heads = row(x, index, width).chunks(rotation.head_dim);
            for (out, x) in out.chunks_mut(rotation.head_dim).zip(heads) {
                let (out, unturned) = out.split_at_mut(2 * half);
                unturned.copy_from_slice(&x[2 * half..]);
                if rotation.is_interleaved {
                    for ((out, x), angle) in
                        out.chunks_exact_mut(2).zip(x.chunks_exact(2)).zip(angles())
                    {
                        (out[0], out[1]) = turned(x[0], x[1], angle);
                    }
                    continue;
                }
                let (first, second) = out.split_at_mut(half);
                let (a, b) = x.split_at(half);
                let pairs = first.iter_mut().zip(second).zip(a.iter().zip(b));
                for (((first, second), (&a, &b)), angle) in pairs.zip(angles()) {
                    (*first, *second) = turned(a, b, angle);
                }
            }
        },
    );
}
