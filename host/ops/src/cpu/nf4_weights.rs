//! Decodes a 4-bit matrix, for as long as one product needs it.

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use recipec_graph::nf4::{BLOCK, Layout};

use super::rows::TASK_NUMBERS;
use super::storage::{produce, read_words};

pub(super) fn dequantize(words: &Tensor, layout: Layout) -> Result<Tensor> {
    const BLOCKS: usize = TASK_NUMBERS / BLOCK;
    read_words(words, |words| {
        produce(&layout.shape, |out| {
            let tasks = out.par_chunks_mut(BLOCKS * BLOCK).enumerate();
            tasks.for_each(|(task, out)| layout.decode(words, task * BLOCKS, out));
            Ok(())
        })
    })
}
