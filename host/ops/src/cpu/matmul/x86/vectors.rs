//! The few instructions that the kernels need, at each width.
// SAFETY: every method only passes its caller's promises on to an intrinsic.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

/// # Safety
/// The processor must have the width, and a pointer must be good for the numbers that are moved.
pub(super) trait Vector: Copy {
    const LANES: usize;

    unsafe fn splat(number: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// At most `count` lanes; the others are zero.
    unsafe fn load_first(from: *const f32, count: usize) -> Self;
    unsafe fn store_first(self, to: *mut f32, count: usize);
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn plus_product(self, a: Self, b: Self) -> Self;
}

macro_rules! vector {
    ($type:ty, $lanes:literal, [$splat:ident, $load:ident, $store:ident, $add:ident, $fma:ident], $($masked:item)*) => {
        impl Vector for $type {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn splat(number: f32) -> Self {
                $splat(number)
            }

            #[inline(always)]
            unsafe fn load(from: *const f32) -> Self {
                $load(from)
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut f32) {
                $store(to, self)
            }

            #[inline(always)]
            unsafe fn plus(self, other: Self) -> Self {
                $add(self, other)
            }

            #[inline(always)]
            unsafe fn plus_product(self, a: Self, b: Self) -> Self {
                $fma(a, b, self)
            }

            $(#[inline(always)] $masked)*
        }
    };
}

vector! { __m512, 16, [_mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_add_ps, _mm512_fmadd_ps],
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        _mm512_maskz_loadu_ps(first_of_16(count), from)
    }
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        _mm512_mask_storeu_ps(to, first_of_16(count), self)
    }
}

vector! { __m256, 8, [_mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_add_ps, _mm256_fmadd_ps],
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        _mm256_maskload_ps(from, first_of_8(count))
    }
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        _mm256_maskstore_ps(to, first_of_8(count), self)
    }
}

#[inline(always)]
fn first_of_16(count: usize) -> u16 {
    ((1_u32 << count.min(16)) - 1) as u16
}

#[inline(always)]
unsafe fn first_of_8(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(
        _mm256_set1_epi32(count.min(8) as i32),
        _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
    )
}

/// Turns four numbers of each of eight runs into four runs of eight.
#[inline(always)]
pub(super) unsafe fn transpose_8_by_4(
    from: *const f32,
    from_stride: usize,
    to: *mut f32,
    to_stride: usize,
) {
    let mut pairs = [_mm256_setzero_ps(); 4];
    for (run, pair) in pairs.iter_mut().enumerate() {
        *pair = _mm256_loadu2_m128(from.add((run + 4) * from_stride), from.add(run * from_stride));
    }
    let [a, b, c, d] = pairs;
    let low_ab = _mm256_unpacklo_ps(a, b);
    let low_cd = _mm256_unpacklo_ps(c, d);
    let high_ab = _mm256_unpackhi_ps(a, b);
    let high_cd = _mm256_unpackhi_ps(c, d);
    _mm256_shuffle_ps::<0x44>(low_ab, low_cd).store(to);
    _mm256_shuffle_ps::<0xee>(low_ab, low_cd).store(to.add(to_stride));
    _mm256_shuffle_ps::<0x44>(high_ab, high_cd).store(to.add(2 * to_stride));
    _mm256_shuffle_ps::<0xee>(high_ab, high_cd).store(to.add(3 * to_stride));
}
