//! The few instructions that the kernels need, at each width.

// SAFETY: every method only passes its caller's promises on to intrinsics.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::arch::x86_64::*;

use crate::cpu::number::{Number, bf16, convert};

pub(super) const MOST_LANES: usize = 16;

/// # Safety
/// The processor must have the width, and a pointer must be good for the numbers that are moved.
pub(super) trait Vector: Copy {
    const LANES: usize;
    /// Runs `work` in a function of its own.
    unsafe fn apart(work: impl FnOnce());
    unsafe fn splat(number: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// At most `count` numbers of type `T`; the other lanes are zero.
    unsafe fn load_first<T: Number>(from: *const u8, count: usize) -> Self;
    unsafe fn store_first<T: Number>(self, to: *const u8, count: usize);
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn plus_product(self, a: Self, b: Self) -> Self;
    /// Of the first `LANES`.
    unsafe fn transpose(vectors: &mut [Self; MOST_LANES]);
}

macro_rules! vector {
    ($type:ty, $lanes:literal, $features:literal, [$splat:ident, $load:ident, $store:ident, $add:ident, $fma:ident], $($own:item)*) => {
        impl Vector for $type {
            const LANES: usize = $lanes;
            #[inline(never)]
            #[target_feature(enable = $features)]
            unsafe fn apart(work: impl FnOnce()) { work() }
            #[inline(always)]
            unsafe fn splat(number: f32) -> Self { $splat(number) }
            #[inline(always)]
            unsafe fn load(from: *const f32) -> Self { $load(from) }
            #[inline(always)]
            unsafe fn store(self, to: *mut f32) { $store(to, self) }
            #[inline(always)]
            unsafe fn plus(self, other: Self) -> Self { $add(self, other) }
            #[inline(always)]
            unsafe fn plus_product(self, a: Self, b: Self) -> Self { $fma(a, b, self) }
            $(#[inline(always)] $own)*
        }
    };
}

/// Transposes each 4 × 4 square that a group of four vectors has.
macro_rules! transpose_fours {
    ($vectors:ident, $lanes:literal, $low:ident, $high:ident, $shuffle:ident) => {
        for group in 0..$lanes / 4 {
            let own = &mut $vectors[4 * group..];
            let (low_ab, low_cd) = ($low(own[0], own[1]), $low(own[2], own[3]));
            let (high_ab, high_cd) = ($high(own[0], own[1]), $high(own[2], own[3]));
            own[0] = $shuffle::<0x44>(low_ab, low_cd);
            own[1] = $shuffle::<0xee>(low_ab, low_cd);
            own[2] = $shuffle::<0x44>(high_ab, high_cd);
            own[3] = $shuffle::<0xee>(high_ab, high_cd);
        }
    };
}

vector! {
    __m512, 16, "avx512f,avx512bw,avx512vl",
    [_mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_add_ps, _mm512_fmadd_ps],
    unsafe fn load_first<T: Number>(from: *const u8, count: usize) -> Self {
        if !T::IS_ROUNDED {
            return _mm512_maskz_loadu_ps(first_of_16(count), from.cast());
        }
        let halves = _mm256_maskz_loadu_epi16(first_of_16(count), from.cast());
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves)))
    }
    unsafe fn store_first<T: Number>(self, to: *const u8, count: usize) {
        if !T::IS_ROUNDED {
            return _mm512_mask_storeu_ps(to.cast_mut().cast(), first_of_16(count), self);
        }
        let rounded = rounded::<Self, 16>(self);
        _mm256_mask_storeu_epi16(to.cast_mut().cast(), first_of_16(count), _mm256_loadu_epi16(rounded.as_ptr().cast()))
    }
    unsafe fn transpose(vectors: &mut [Self; MOST_LANES]) {
        transpose_fours!(vectors, 16, _mm512_unpacklo_ps, _mm512_unpackhi_ps, _mm512_shuffle_ps);
        for first in 0..4 {
            let (a, b, c, d) = (vectors[first], vectors[first + 4], vectors[first + 8], vectors[first + 12]);
            let (even_ab, odd_ab) = (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
            let (even_cd, odd_cd) = (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
            vectors[first] = _mm512_shuffle_f32x4::<0x88>(even_ab, even_cd);
            vectors[first + 4] = _mm512_shuffle_f32x4::<0x88>(odd_ab, odd_cd);
            vectors[first + 8] = _mm512_shuffle_f32x4::<0xdd>(even_ab, even_cd);
            vectors[first + 12] = _mm512_shuffle_f32x4::<0xdd>(odd_ab, odd_cd);
        }
    }
}

vector! {
    __m256, 8, "avx2,fma",
    [_mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_add_ps, _mm256_fmadd_ps],
    unsafe fn load_first<T: Number>(from: *const u8, count: usize) -> Self {
        if !T::IS_ROUNDED {
            return if count >= 8 { Self::load(from.cast()) } else { _mm256_maskload_ps(from.cast(), first_of_8(count)) };
        }
        let halves = if count >= 8 {
            _mm_loadu_si128(from.cast())
        } else {
            // Masks cover whole words, so an odd last number is put in by itself.
            let pairs = _mm_maskload_epi32(from.cast(), _mm256_castsi256_si128(first_of_8(count / 2)));
            let last = if count % 2 == 1 { *from.cast::<i16>().add(count - 1) } else { 0 };
            let is_last = _mm_cmpeq_epi16(_mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8), _mm_set1_epi16(count as i16));
            _mm_or_si128(pairs, _mm_and_si128(is_last, _mm_set1_epi16(last)))
        };
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves)))
    }
    unsafe fn store_first<T: Number>(self, to: *const u8, count: usize) {
        // Masked stores are slow on AMD.
        let (to, mut all, rounded) = (to.cast_mut().cast::<T>(), [0.0; 8], rounded::<Self, 8>(self));
        self.store(all.as_mut_ptr());
        let from = if T::IS_ROUNDED { rounded.as_ptr().cast() } else { all.as_ptr().cast() };
        if count >= 8 { to.copy_from_nonoverlapping(from, 8) } else { to.copy_from_nonoverlapping(from, count) }
    }
    unsafe fn transpose(vectors: &mut [Self; MOST_LANES]) {
        transpose_fours!(vectors, 8, _mm256_unpacklo_ps, _mm256_unpackhi_ps, _mm256_shuffle_ps);
        for first in 0..4 {
            let (a, b) = (vectors[first], vectors[first + 4]);
            vectors[first] = _mm256_permute2f128_ps::<0x20>(a, b);
            vectors[first + 4] = _mm256_permute2f128_ps::<0x31>(a, b);
        }
    }
}

#[inline(always)]
unsafe fn rounded<V: Vector, const LANES: usize>(vector: V) -> [bf16; LANES] {
    let (mut wide, mut rounded) = ([0.0; LANES], [bf16::ZERO; LANES]);
    vector.store(wide.as_mut_ptr());
    convert(&mut rounded, &wide);
    rounded
}

#[inline(always)]
fn first_of_16(count: usize) -> u16 {
    ((1_u32 << count.min(16)) - 1) as u16
}

#[inline(always)]
unsafe fn first_of_8(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}
