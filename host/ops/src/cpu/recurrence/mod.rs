//! The gated recurrence: its gates, and a task for each head of each sequence.

mod head;
mod state;

use std::ops::Range;

use candle_core::{Device, Result, Tensor};
use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

use self::head::{Gradients, Head};
use super::blocks::{blocks, head_of, pieces};
use super::storage::{matrix, matrix_mut, produce, read, write};
use crate::{RecurrenceInputs, RecurrenceShape};

type Matrices<'a> = RecurrenceInputs<ArrayView2<'a, f32>>;

fn with_matrices<T>(
    inputs: &RecurrenceInputs<Tensor>,
    work: impl FnOnce(&Matrices) -> Result<T>,
) -> Result<T> {
    let borrowed = inputs.try_map(|x| Ok((read(x)?, x.dim(x.rank() - 1)?)))?;
    work(&borrowed.try_map(|(numbers, width)| matrix(numbers, *width))?)
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// Of one token in one head.
struct Gates {
    biased_step: f32,
    rate: f32,
    log_decay: f32,
    strength: f32,
}

impl Gates {
    fn new(inputs: &Matrices, row: usize, head: usize) -> Self {
        let biased_step = inputs.steps[[row, head]] + inputs.dt_bias[[0, head]];
        let size = biased_step.max(0.0) + (-biased_step.abs()).exp().ln_1p();
        let rate = -inputs.a_log[[0, head]].exp();
        let strength = inputs.strengths.map_or(size, |strengths| sigmoid(strengths[[row, head]]));
        Self { biased_step, rate, log_decay: rate * size, strength }
    }

    /// The gradients of the step, the strength and `a_log`, as they were given.
    fn backward(&self, dlog_decay: f32, dstrength: f32, is_delta_rule: bool) -> [f32; 3] {
        let dsize = dlog_decay * self.rate + if is_delta_rule { 0.0 } else { dstrength };
        [
            dsize * sigmoid(self.biased_step),
            dstrength * self.strength * (1.0 - self.strength),
            dlog_decay * self.log_decay,
        ]
    }
}

fn head<'a>(
    inputs: &'a Matrices,
    shape: &RecurrenceShape,
    rows: &Range<usize>,
    index: usize,
) -> Head<'a> {
    let settings = shape.settings;
    let of_key_head = |x| head_of(x, rows, index / shape.heads_per_key(), settings.key_dim);
    let gates = rows.clone().map(|row| Gates::new(inputs, row, index));
    let (log_decays, strengths) = gates.map(|gates| (gates.log_decay, gates.strength)).unzip();
    Head {
        queries: of_key_head(inputs.queries.view()),
        keys: of_key_head(inputs.keys.view()),
        values: head_of(inputs.values.view(), rows, index, settings.value_dim),
        log_decays,
        strengths,
        is_delta_rule: settings.is_delta_rule,
    }
}

pub(super) fn forward(
    inputs: &RecurrenceInputs<Tensor>,
    shape: &RecurrenceShape,
    carried: Option<&Tensor>,
) -> Result<Tensor> {
    let settings = shape.settings;
    let (heads, state_size) = (settings.heads, settings.key_dim * settings.value_dim);
    let run = |inputs: &Matrices, out: &mut [f32], carried: &mut [f32]| {
        let out = matrix_mut(out, inputs.values.ncols())?;
        let outputs = blocks(out, shape.sequences.iter().map(Range::len), heads);
        let mut carried = carried.chunks_mut(state_size);
        let tasks = Vec::from_iter(outputs.into_iter().map(|out| (out, carried.next())));
        tasks.into_par_iter().enumerate().for_each(|(task, (out, carried))| {
            let head = head(inputs, shape, &shape.sequences[task / heads], task % heads);
            let mut state = head.zero_state();
            state.set_transposed(carried.as_deref().unwrap_or_default());
            head.forward(&mut state, out);
            carried
                .into_iter()
                .flatten()
                .zip(state.matrix().t())
                .for_each(|(kept, new)| *kept = *new);
        });
        Ok(())
    };
    with_matrices(inputs, |matrices| {
        produce(inputs.values.shape(), |out| match carried {
            Some(carried) => write(carried, |carried| run(matrices, out, carried)),
            None => run(matrices, out, &mut []),
        })
    })
}

fn tensor_of(x: Array2<f32>) -> Result<Tensor> {
    let dims = x.dim();
    Tensor::from_vec(x.into_raw_vec_and_offset().0, dims, &Device::Cpu)
}

pub(super) fn backward(
    dy: &Tensor,
    inputs: &RecurrenceInputs<Tensor>,
    shape: &RecurrenceShape,
) -> Result<RecurrenceInputs<Tensor>> {
    let (numbers, width) = (read(dy)?, dy.dim(1)?);
    with_matrices(inputs, |inputs| {
        let [queries, keys, values, gates] =
            all_heads_backward(matrix(&numbers, width)?, inputs, shape);
        let is_delta_rule = shape.settings.is_delta_rule;
        let of_gates = Array2::from_shape_fn(inputs.steps.dim(), |(row, head)| {
            Gates::new(inputs, row, head).backward(
                gates[[row, 2 * head]],
                gates[[row, 2 * head + 1]],
                is_delta_rule,
            )
        });
        let of_gate = |kind: usize| tensor_of(of_gates.map(|grads| grads[kind]));
        Ok(RecurrenceInputs {
            queries: tensor_of(queries)?,
            keys: tensor_of(keys)?,
            values: tensor_of(values)?,
            steps: of_gate(0)?,
            strengths: is_delta_rule.then(|| of_gate(1)).transpose()?,
            a_log: of_gate(2)?,
            dt_bias: of_gate(0)?,
        })
    })
}

/// One task owns each key head of each sequence, so its sums have a fixed order.
fn all_heads_backward(
    dy: ArrayView2<f32>,
    inputs: &Matrices,
    shape: &RecurrenceShape,
) -> [Array2<f32>; 4] {
    let (settings, group) = (shape.settings, shape.heads_per_key());
    let widths = [inputs.keys.ncols(), inputs.keys.ncols(), dy.ncols(), 2 * settings.heads];
    let mut grads = widths.map(|width| Array2::zeros((dy.nrows(), width)));
    let [queries, keys, values, gates] = grads
        .each_mut()
        .map(|x| blocks(x.view_mut(), shape.sequences.iter().map(Range::len), settings.key_heads));
    let tasks = (queries, keys, values, gates).into_par_iter().enumerate();
    tasks.for_each(|(task, (mut queries, mut keys, values, gates))| {
        let rows = &shape.sequences[task / settings.key_heads];
        let members = pieces(values, 1, vec![settings.value_dim; group]).into_iter().zip(pieces(
            gates,
            1,
            vec![2; group],
        ));
        for (index, (mut values, mut gates)) in (task % settings.key_heads * group..).zip(members) {
            let grads = &mut Gradients {
                queries: queries.view_mut(),
                keys: keys.view_mut(),
                values: values.view_mut(),
                gates: gates.view_mut(),
            };
            head(inputs, shape, rows, index)
                .backward(head_of(dy, rows, index, settings.value_dim), grads);
        }
    });
    grads
}
