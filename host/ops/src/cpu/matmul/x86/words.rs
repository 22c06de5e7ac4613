//! What a packed word of 32 bits holds: one term of a sum in f32, or two in bf16.

// SAFETY: every method only passes its caller's promises on to intrinsics.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;
use std::marker::PhantomData;

use super::vectors::Vector;
use crate::cpu::number::Number;

/// # Safety
/// The processor must have the instructions, and a pointer must be good for `count` numbers of type `T`.
pub(super) trait Words {
    type Vector: Vector;
    const TERMS: usize;
    /// Runs `work` in a function of its own.
    unsafe fn apart(work: impl FnOnce());
    /// Of the terms of one sum, which are adjacent.
    unsafe fn along<T: Number>(from: *const u8, count: usize) -> Self::Vector;
    /// Of one word for each of several sums. Any next terms lie `next` bytes further on.
    unsafe fn across<T: Number>(from: *const u8, next: Option<usize>, count: usize)
    -> Self::Vector;
    unsafe fn plus_product(sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}

pub(super) struct Singles<V>(PhantomData<V>);

impl<V: Vector> Words for Singles<V> {
    type Vector = V;
    const TERMS: usize = 1;

    #[inline(always)]
    unsafe fn apart(work: impl FnOnce()) {
        V::apart(work)
    }

    #[inline(always)]
    unsafe fn along<T: Number>(from: *const u8, count: usize) -> V {
        V::load_first::<T>(from, count)
    }

    #[inline(always)]
    unsafe fn across<T: Number>(from: *const u8, _: Option<usize>, count: usize) -> V {
        V::load_first::<T>(from, count)
    }

    #[inline(always)]
    unsafe fn plus_product(sums: V, a: V, b: V) -> V {
        sums.plus_product(a, b)
    }
}

/// Only for factors in bf16.
pub(super) struct Pairs;

impl Words for Pairs {
    type Vector = __m512;
    const TERMS: usize = 2;

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    unsafe fn apart(work: impl FnOnce()) {
        work()
    }

    #[inline(always)]
    unsafe fn along<T: Number>(from: *const u8, count: usize) -> __m512 {
        let mask = ((1_u64 << count.min(32)) - 1) as u32;
        _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(mask, from.cast()))
    }

    #[inline(always)]
    unsafe fn across<T: Number>(from: *const u8, next: Option<usize>, count: usize) -> __m512 {
        let low =
            _mm512_srli_epi32::<16>(_mm512_castps_si512(__m512::load_first::<T>(from, count)));
        let high = __m512::load_first::<T>(
            from.wrapping_add(next.unwrap_or(0)),
            if next.is_some() { count } else { 0 },
        );
        _mm512_castsi512_ps(_mm512_or_si512(low, _mm512_castps_si512(high)))
    }

    #[inline(always)]
    unsafe fn plus_product(sums: __m512, a: __m512, b: __m512) -> __m512 {
        use std::mem::transmute;
        _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
    }
}
