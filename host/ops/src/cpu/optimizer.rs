//! The gradient's norm, and clipping with AdamW in one pass over memory.

use rayon::prelude::*;

use super::rows::TASK_NUMBERS;
use super::simd::{sum_of, vectorised};
use crate::AdamStep;

pub(super) fn squared_norm(numbers: &[f32]) -> f64 {
    let squares = |chunk: &[f32]| {
        vectorised(
            #[inline(always)]
            || f64::from(sum_of([chunk], |[x]| x * x)),
        )
    };
    // Collected first, so that the order of the sum is fixed.
    numbers.par_chunks(TASK_NUMBERS).map(squares).collect::<Vec<_>>().iter().sum()
}

/// Takes the weight, its gradient, and the first and second moments.
pub(super) fn adamw(state: [&mut [f32]; 4], step: &AdamStep) {
    let [clip, beta1, rest1, beta2, rest2, decay, step_size, unbias, eps] = step.factors();
    // An unused row's moments decay into subnormal numbers, which are slow and change nothing.
    let flushed = |moment: f32| if moment.abs() < f32::MIN_POSITIVE { 0.0 } else { moment };

    let [weight, grad, first, second] = state.map(|numbers| numbers.par_chunks_mut(TASK_NUMBERS));
    (weight, grad, first, second).into_par_iter().for_each(|(weight, grad, first, second)| {
        vectorised(
            #[inline(always)]
            move || {
                for (((weight, grad), first), second) in
                    weight.iter_mut().zip(grad).zip(first).zip(second)
                {
                    let clipped = std::mem::take(grad) * clip;
                    *first = flushed(beta1 * *first + rest1 * clipped);
                    *second = flushed(beta2 * *second + rest2 * clipped * clipped);
                    *weight = *weight * decay - step_size * *first / (second.sqrt() * unbias + eps);
                }
            },
        );
    });
}
