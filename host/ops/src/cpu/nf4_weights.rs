//! Decodes a 4-bit matrix, for as long as one product needs it.

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use recipec_graph::nf4::{BLOCK, Layout};

use super::number::{Number, convert};
use super::rows::TASK_NUMBERS;
use super::simd::vectorised;
use super::storage::{produce, read_words};

pub(super) fn dequantize<T: Number>(words: &Tensor, layout: Layout) -> Result<Tensor> {
    const BLOCKS: usize = TASK_NUMBERS / BLOCK;
    read_words(words, |words| {
        produce::<T>(&layout.shape, |out| {
            out.par_chunks_mut(BLOCKS * BLOCK).enumerate().for_each(|(task, out)| {
                decode(layout, words, task * BLOCKS, out);
            });
            Ok(())
        })
    })
}

/// Fills `out` with the numbers from the start of block `first` on.
#[allow(unsafe_code)]
fn decode<T: Number>(layout: Layout, words: &[u32], first: usize, out: &mut [T]) {
    #[cfg(target_arch = "x86_64")]
    if super::Isa::in_use() >= super::Isa::Avx2
        && let (blocks, []) = out.as_chunks_mut()
    {
        // SAFETY: the processor has AVX2.
        return unsafe { decode_with_avx2(layout, words, first, blocks) };
    }
    let decoded = &mut [0.0; TASK_NUMBERS][..out.len()];
    layout.decode(words, first, decoded);
    vectorised(
        #[inline(always)]
        || convert(out, decoded),
    );
}

/// The table of 16 values fits in two registers, and the compiler does not find that.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn decode_with_avx2<T: Number>(
    layout: Layout,
    words: &[u32],
    first: usize,
    out: &mut [[T; BLOCK]],
) {
    use std::arch::x86_64::*;

    use bytemuck::{cast, cast_slice, pod_read_unaligned};

    let [low, high]: [__m256; 2] = pod_read_unaligned(cast_slice(&words[..16]));
    // The first number of a byte is in its upper half.
    let shifts = _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24);
    let blocks = words[layout.codes()].as_chunks::<{ BLOCK / 8 }>().0;
    for (block, out) in (first..).zip(out) {
        let scale = _mm256_set1_ps(layout.scale(words, block));
        for (&word, out) in blocks[block].iter().zip(out.as_chunks_mut::<8>().0) {
            let codes = _mm256_srlv_epi32(_mm256_set1_epi32(word as i32), shifts);
            let values = _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(low, codes),
                _mm256_permutevar8x32_ps(high, codes),
                _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes)),
            );
            convert(out, &cast::<_, [f32; 8]>(_mm256_mul_ps(values, scale)));
        }
    }
}
