//! The routines that are compiled for each instruction set.

#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::{__m256, __m512};

use super::blocks::{Ahead, Pass};
use super::packing::pack_block;
use super::vectors::Vector;
use super::window::Window;
use super::words::{Pairs, Singles, Words};
use crate::cpu::isa::Isa;

/// The processor has it. Its routines ask for the other promises of those that they call.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    /// In a word.
    pub terms: usize,
    /// Of a panel.
    pub width: usize,
    pub pack: unsafe fn(Window, *mut f32),
    pub pass: unsafe fn(Pass, &mut Ahead),
}

macro_rules! kernel {
    ($features:literal, $words:ty, wide: $wide:literal) => {{
        #[target_feature(enable = $features)]
        unsafe fn pack(b: Window, to: *mut f32) {
            pack_block::<$words>(b, to)
        }
        #[target_feature(enable = $features)]
        unsafe fn pass(pass: Pass, ahead: &mut Ahead) {
            pass.compute::<$words, $wide>(ahead)
        }
        let width = 2 * <$words as Words>::Vector::LANES;
        Kernel { terms: <$words>::TERMS, width, pack, pass }
    }};
}

impl Kernel {
    /// `are_bf16` is said of both factors.
    pub fn best(isa: Isa, are_bf16: bool) -> Option<Self> {
        Some(match isa.min(Isa::in_use()) {
            Isa::Avx512Bf16 if are_bf16 => {
                kernel!("avx512f,avx512bw,avx512vl,avx512bf16", Pairs, wide: 4)
            }
            Isa::Avx512Bf16 | Isa::Avx512 => {
                kernel!("avx512f,avx512bw,avx512vl", Singles<__m512>, wide: 4)
            }
            Isa::Avx2 => kernel!("avx2,fma", Singles<__m256>, wide: 2),
            Isa::Baseline => return None,
        })
    }
}
