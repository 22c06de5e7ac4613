//! Zeros for a buffer that is too large for the caches.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use rayon::prelude::*;

use super::rows::TASK_NUMBERS;

pub(super) fn zeros(len: usize) -> Vec<f32> {
    let mut numbers = Box::new_uninit_slice(len);
    numbers.par_chunks_mut(16 * TASK_NUMBERS).for_each(clear);
    // SAFETY: each has been written.
    unsafe { numbers.assume_init() }.into_vec()
}

/// Streaming stores are over twice as fast as ordinary ones, which first read what they replace.
#[cfg(target_arch = "x86_64")]
fn clear(numbers: &mut [MaybeUninit<f32>]) {
    use std::arch::x86_64::{__m128, _mm_setzero_ps, _mm_sfence, _mm_stream_ps};

    // SAFETY: a vector is four numbers and aligned, and the fence comes before any other use of it.
    unsafe {
        let (before, vectors, after) = numbers.align_to_mut::<MaybeUninit<__m128>>();
        before.iter_mut().chain(after).for_each(|number| _ = number.write(0.0));
        for vector in vectors {
            _mm_stream_ps(vector.as_mut_ptr().cast(), _mm_setzero_ps());
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn clear(numbers: &mut [MaybeUninit<f32>]) {
    numbers.fill(MaybeUninit::new(0.0));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clears_just_its_numbers_at_any_alignment() {
        for (start, len) in (0..8).flat_map(|start| (0..24).map(move |len| (start, len))) {
            let mut numbers = [MaybeUninit::new(1.0); 32];
            clear(&mut numbers[start..start + len]);
            for (place, number) in numbers.iter().enumerate() {
                let expected = if (start..start + len).contains(&place) { 0.0 } else { 1.0 };
                // SAFETY: it was one to begin with.
                assert_eq!(unsafe { number.assume_init() }, expected);
            }
        }
    }
}
