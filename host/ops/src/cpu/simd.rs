//! Run-time choice of vector instructions, and arithmetic written so that it vectorises.
//!
//! The source is the same for every instruction set and fixes the order of its operations, so
//! all of them give the same bits.

const LANES: usize = 16;

/// Runs `kernel` compiled for the widest vectors that this CPU has. Only code that is inlined
/// into it benefits, so mark the closure `#[inline(always)]`.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn vectorised<R>(kernel: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the feature.
            return unsafe { with_avx512(kernel) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has the feature.
            return unsafe { with_avx2(kernel) };
        }
    }
    kernel()
}

/// Folds equally long slices in independent lanes, then joins the lanes.
#[inline(always)]
fn fold<const N: usize>(
    slices: [&[f32]; N],
    start: f32,
    term: impl Fn([f32; N]) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let len = slices[0].len();
    assert!(slices.iter().all(|slice| slice.len() >= len));
    let mut lanes = [start; LANES];
    for first in (0..len / LANES).map(|index| index * LANES) {
        // `array::map` is not always inlined, and then nothing is vectorised.
        let mut chunks = [&[0.0; LANES]; N];
        for (chunk, slice) in chunks.iter_mut().zip(slices) {
            *chunk = slice[first..].first_chunk().unwrap_or(chunk);
        }
        for (lane, value) in lanes.iter_mut().enumerate() {
            *value = join(*value, term(std::array::from_fn(|slice| chunks[slice][lane])));
        }
    }
    // Without this barrier the compiler shapes the loop above after the narrow steps below.
    let lanes = std::hint::black_box(lanes);
    let quarters: [f32; 4] = std::array::from_fn(|i| {
        join(join(lanes[i], lanes[i + 8]), join(lanes[i + 4], lanes[i + 12]))
    });
    let mut total = join(join(quarters[0], quarters[2]), join(quarters[1], quarters[3]));
    for index in len / LANES * LANES..len {
        total = join(total, term(slices.map(|slice| slice[index])));
    }
    total
}

#[inline(always)]
pub(super) fn sum_of<const N: usize>(slices: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    fold(slices, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(super) fn largest(row: &[f32]) -> f32 {
    fold([row], f32::NEG_INFINITY, |[x]| x, |a, b| if a > b { a } else { b })
}

/// eˣ within two units in the last place, for x from −60 to 60. Below that it is zero and above
/// it stays level, which keeps slow subnormal numbers out of the GEMMs. NaN stays NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LIMIT: f32 = 60.0;
    // Adding this leaves the nearest whole number in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

    let bounded = if x > LIMIT { LIMIT } else { x };
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let r = bounded - power * LN_2_HIGH - power * LN_2_LOW;
    let square = r * r;
    let high = (1.0 / 24.0 + r * (1.0 / 120.0)) + square * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = 1.0 + (r + square * ((0.5 + r * (1.0 / 6.0)) + square * high));
    let scale = f32::from_bits((shifted.to_bits() << 23).wrapping_add(1.0_f32.to_bits()));
    if x < -LIMIT { 0.0 } else { series * scale }
}

/// Replaces `row` by `exp(factor × (x − max))`, and returns the maximum and the new row's sum.
#[inline(always)]
pub(super) fn exponentiate(row: &mut [f32], factor: f32) -> (f32, f32) {
    let max = largest(row);
    for x in row.iter_mut() {
        *x = exp(factor * (*x - max));
    }
    (max, sum_of([row], |[x]| x))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for step in -60_000..=60_000 {
            let x = step as f32 / 1000.0;
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
