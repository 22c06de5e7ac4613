//! The gradient's norm, and the optimizers' passes over memory.

use candle_core::Result;
use rayon::prelude::*;
use recipec_plan::optimizer_state::BLOCK;

use super::number::{bf16, convert};
use super::rows::TASK_NUMBERS;
use super::simd::{sum_of, vectorised};
use super::storage::{update, write, write_words};
use crate::{AdamState, AdamStep, ByteAdamState, byte_moments};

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

pub(super) fn adamw(state: AdamState, step: &AdamStep) -> Result<()> {
    write(state.weight, |weight| {
        write(state.grad, |grad| {
            write(state.first_moment, |first| {
                write(state.second_moment, |second| {
                    let mut run = |rounded: &mut [bf16]| {
                        update_numbers([weight, grad, first, second], rounded, step)
                    };
                    match state.rounded {
                        Some(rounded) => update(rounded, run),
                        None => {
                            run(&mut []);
                            Ok(())
                        }
                    }
                })
            })
        })
    })
}

/// Takes the weight, its gradient, and the first and second moments. `rounded` may be empty.
fn update_numbers(state: [&mut [f32]; 4], rounded: &mut [bf16], step: &AdamStep) {
    let [clip, beta1, rest1, beta2, rest2, decay, step_size, unbias, eps] = step.factors();
    // An unused row's moments decay into subnormal numbers, which are slow and change nothing.
    let flushed = |moment: f32| if moment.abs() < f32::MIN_POSITIVE { 0.0 } else { moment };

    let [weight, grad, first, second] = state.map(|numbers| numbers.par_chunks_mut(TASK_NUMBERS));
    let mut rounded = Vec::from_iter(rounded.chunks_mut(TASK_NUMBERS));
    rounded.resize_with(weight.len(), Default::default);
    (weight, grad, first, second, rounded).into_par_iter().for_each(
        |(weight, grad, first, second, rounded)| {
            vectorised(
                #[inline(always)]
                move || {
                    for (((weight, grad), first), second) in
                        weight.iter_mut().zip(grad).zip(first).zip(second)
                    {
                        let clipped = std::mem::take(grad) * clip;
                        *first = flushed(beta1 * *first + rest1 * clipped);
                        *second = flushed(beta2 * *second + rest2 * clipped * clipped);
                        *weight =
                            *weight * decay - step_size * *first / (second.sqrt() * unbias + eps);
                    }
                    convert(rounded, weight);
                },
            );
        },
    );
}

pub(super) fn adamw_8bit(state: ByteAdamState, step: &AdamStep, start: usize) -> Result<()> {
    write(state.weight, |weight| {
        write(state.grad, |grad| {
            write(state.scales[0], |first_scales| {
                write(state.scales[1], |second_scales| {
                    write_words(state.codes[0], |first| {
                        write_words(state.codes[1], |second| {
                            let numbers = [weight, grad, first_scales, second_scales];
                            update_blocks(numbers, [first, second], step, start);
                            Ok(())
                        })
                    })
                })
            })
        })
    })
}

fn update_blocks(numbers: [&mut [f32]; 4], codes: [&mut [u32]; 2], step: &AdamStep, start: usize) {
    let (factors, key) = (step.factors(), byte_moments::rounding_key(step));
    let blocks = Vec::from_iter(byte_moments::blocks(numbers, codes, start));
    blocks.into_par_iter().with_min_len(TASK_NUMBERS / BLOCK).for_each(|block| {
        vectorised(
            #[inline(always)]
            || block.update(factors, key),
        );
    });
}

pub(super) fn mix(target: &mut [f32], own: f32, other: &[f32], factor: f32) {
    target.par_chunks_mut(TASK_NUMBERS).zip(other.par_chunks(TASK_NUMBERS)).for_each(
        |(target, other)| {
            target
                .iter_mut()
                .zip(other)
                .for_each(|(target, other)| *target = own * *target + factor * other);
        },
    );
}
