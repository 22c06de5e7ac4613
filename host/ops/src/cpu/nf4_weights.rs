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
                let decoded = &mut [0.0; BLOCKS * BLOCK][..out.len()];
                layout.decode(words, task * BLOCKS, decoded);
                vectorised(
                    #[inline(always)]
                    || convert(out, decoded),
                );
            });
            Ok(())
        })
    })
}
