//! Run-time choice of vector instructions, and arithmetic written so that it vectorises.
//!
//! The source is the same for every instruction set and fixes the order of its operations, so
//! all of them give the same bits.

use super::number::{Number, convert};

pub(super) const LANES: usize = 16;
/// Exponentials that go through their stages together. Fewer would wait for their own results.
pub(super) const EXP_BATCH: usize = 3 * LANES;

/// Runs `kernel` compiled for the widest vectors in use. Only code that is inlined into it
/// benefits, so mark the closure `#[inline(always)]`.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn vectorised<R>(kernel: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        use super::isa::Isa;
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        match Isa::in_use() {
            // SAFETY: the CPU has the features.
            Isa::Avx512 | Isa::Avx512Bf16 => return unsafe { with_avx512(kernel) },
            // SAFETY: as above.
            Isa::Avx2 => return unsafe { with_avx2(kernel) },
            Isa::Baseline => {}
        }
    }
    kernel()
}

/// Asks for numbers that will soon be read, and that the processor would not find by itself.
#[inline(always)]
#[allow(unsafe_code)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn prefetch<T>(numbers: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in numbers.chunks(64 / size_of::<T>()) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a prefetch cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) }
    }
}

#[inline(always)]
fn joined(lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    // Without this barrier the compiler shapes the caller's loop after the narrow steps below.
    let lanes = std::hint::black_box(lanes);
    let quarters: [f32; 4] = std::array::from_fn(|i| {
        join(join(lanes[i], lanes[i + 8]), join(lanes[i + 4], lanes[i + 12]))
    });
    join(join(quarters[0], quarters[2]), join(quarters[1], quarters[3]))
}

/// Folds equally long slices in independent lanes, then joins the lanes.
#[inline(always)]
fn fold<T: Number, const N: usize>(
    slices: [&[T]; N],
    start: f32,
    term: impl Fn([f32; N]) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let len = slices[0].len();
    // `array::map` is not always inlined, and then nothing is vectorised.
    let mut chunks: [&[[T; LANES]]; N] = [&[]; N];
    for (chunks, slice) in chunks.iter_mut().zip(slices) {
        *chunks = &slice.as_chunks().0[..len / LANES];
    }
    let mut lanes = [start; LANES];
    for index in 0..len / LANES {
        let mut wide = [[0.0; LANES]; N];
        for (wide, chunks) in wide.iter_mut().zip(chunks) {
            convert(wide, &chunks[index]);
        }
        for (lane, value) in lanes.iter_mut().enumerate() {
            *value = join(*value, term(std::array::from_fn(|slice| wide[slice][lane])));
        }
    }
    let mut total = joined(lanes, &join);
    for index in len / LANES * LANES..len {
        total = join(total, term(slices.map(|slice| slice[index].wide())));
    }
    total
}

#[inline(always)]
pub(super) fn sum_of<T: Number, const N: usize>(
    slices: [&[T]; N],
    term: impl Fn([f32; N]) -> f32,
) -> f32 {
    fold(slices, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub(super) fn dot<A: Number, B: Number>(a: &[A], b: &[B]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for (lane, sum) in lanes.iter_mut().enumerate() {
            *sum += a[lane].wide() * b[lane].wide();
        }
    }
    a_rest
        .iter()
        .zip(b_rest)
        .fold(joined(lanes, |a, b| a + b), |sum, (a, b)| sum + a.wide() * b.wide())
}

#[inline(always)]
pub(super) fn largest(row: &[f32]) -> f32 {
    fold([row], f32::NEG_INFINITY, |[x]| x, |a, b| if a > b { a } else { b })
}

/// eˣ with a relative error under 2⁻²³, for x from −60 to 60. From −61 down it is zero and above
/// 60 it stays level, which keeps slow subnormal numbers out of the GEMMs. NaN stays NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let mut numbers = [x];
    exp_each(&mut numbers);
    numbers[0]
}

/// As `exp`, in place and stage by stage.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) fn exp_each<const N: usize>(x: &mut [f32; N]) {
    const LEAST: f32 = -61.0;
    const MOST: f32 = 60.0;
    // In place of f32's 127, so that the least power of two has the bits of zero.
    const BIAS: u32 = 88;
    const UNBIAS: f32 = (1_u64 << (127 - BIAS)) as f32;
    // Adding this leaves the nearest whole number, with the bias, in the low bits.
    const ROUNDER: f32 = ((3 << 22) + BIAS) as f32;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    // From the highest. All but the last two are fitted for the least error where |r| ≤ ln(2) / 2.
    const TERMS: [f32; 7] =
        [0.001_381_459_9, 0.008_368_717, 0.041_668_39, 0.166_665_21, 0.499_999_94, 1.0, 1.0];

    let (mut shifted, mut sums) = ([0.0; N], [UNBIAS * TERMS[0]; N]);
    for i in 0..N {
        x[i] = x[i].clamp(LEAST, MOST);
    }
    for i in 0..N {
        shifted[i] = x[i].mul_add(std::f32::consts::LOG2_E, ROUNDER);
    }
    for i in 0..N {
        let power = shifted[i] - ROUNDER;
        x[i] = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, x[i]));
    }
    for term in &TERMS[1..] {
        for i in 0..N {
            sums[i] = sums[i].mul_add(x[i], UNBIAS * term);
        }
    }
    for i in 0..N {
        x[i] = sums[i] * f32::from_bits(shifted[i].to_bits() << 23);
    }
}

/// Replaces `row` by `exp(factor × (x − max))`, and returns the maximum and the new row's sum.
#[inline(always)]
pub(super) fn exponentiate(row: &mut [f32], factor: f32) -> (f32, f32) {
    let (max, mut sums) = (largest(row), [0.0; LANES]);
    let rest = exponentiate_chunks::<EXP_BATCH>(row, [factor, max], &mut sums);
    let rest = exponentiate_chunks::<LANES>(rest, [factor, max], &mut sums);
    let mut sum = joined(sums, |a, b| a + b);
    for x in rest {
        *x = exp(factor * (*x - max));
        sum += *x;
    }
    (max, sum)
}

/// Returns the numbers that fill no chunk.
#[inline(always)]
fn exponentiate_chunks<'a, const N: usize>(
    row: &'a mut [f32],
    [factor, max]: [f32; 2],
    sums: &mut [f32; LANES],
) -> &'a mut [f32] {
    let (chunks, rest) = row.as_chunks_mut::<N>();
    for chunk in chunks {
        for x in chunk.iter_mut() {
            *x = factor * (*x - max);
        }
        exp_each(chunk);
        for lanes in chunk.as_chunks::<LANES>().0 {
            for (sum, x) in sums.iter_mut().zip(lanes) {
                *sum += x;
            }
        }
    }
    rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for step in -60_000..=60_000 {
            let x = step as f32 / 1000.0;
            let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!([0.0, -61.0, -1e30, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        assert_eq!(exp(f32::INFINITY), exp(60.0));
        assert!(exp(f32::NAN).is_nan());
    }
}
