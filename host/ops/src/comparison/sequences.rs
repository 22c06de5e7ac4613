//! Runs the ops that work along sequences, on several of unlike lengths.

use std::ops::Range;

use candle_core::{Error, Result, Tensor};
use recipec_graph::RecurrenceSettings;

use super::draw::Draw;
use crate::{AttentionShape, Kernels, Mask, Need, RecurrenceInputs, RecurrenceShape, SequenceRows};

/// A long sequence, a short one, and one with other keys than queries: another text's, or cached ones.
fn sequences(draw: &mut Draw, rows: usize, is_cross: bool) -> Vec<SequenceRows> {
    let short = draw.pick(&[1, 2, 17]);
    let last = draw.pick(&[1, 31, 65]);
    let last_keys = draw.pick(&[1, 70]) + if is_cross { 0 } else { last };
    let (mut queries, mut keys) = (0..0, 0..0);
    let lengths = [(short, short), (last, last_keys), (rows, rows)];
    let place = |(query_rows, key_rows)| {
        queries = queries.end..queries.end + query_rows;
        keys = keys.end..keys.end + key_rows;
        SequenceRows { queries: queries.clone(), keys: keys.clone() }
    };
    lengths.map(place).into()
}

/// A short one, one that reaches across tiles and windows, and one up to the last row.
fn blocks(sequence: &SequenceRows) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = sequence.queries;
    [start + 1..start + 4, start + 9..start + 150, start + 150..end]
        .into_iter()
        .map(move |block| block.start..block.end.min(end))
        .filter(|block| !block.is_empty())
}

pub(super) fn attention(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    need: &Need,
    rows: usize,
) -> Result<Vec<Tensor>> {
    let Need::Attention {
        heads,
        kv_heads,
        head_dim,
        value_dim,
        has_softcap,
        has_sinks,
        mask,
        has_blocks,
        has_dropout,
        has_bias,
    } = *need
    else {
        return Err(Error::msg("this is not attention"));
    };
    let sequences = sequences(draw, rows, mask == Mask::Full && !has_bias);
    let longest = sequences.iter().map(|sequence| sequence.keys.len()).max().unwrap_or(1);
    let (queries, keys) = sequences.last().map_or((0, 0), |last| (last.queries.end, last.keys.end));
    let shape = &AttentionShape {
        heads,
        kv_heads,
        head_dim,
        value_dim,
        scale: (head_dim as f32).sqrt().recip(),
        softcap: has_softcap.then_some(3.0),
        sinks: has_sinks.then(|| draw.shaped(&[heads], |x| 4.0 * x)).transpose()?,
        bias: has_bias.then(|| draw.tensor(&[2 * longest - 1, heads])).transpose()?,
        mask,
        blocks: sequences
            .iter()
            .filter(|_| has_blocks && mask != Mask::Full)
            .flat_map(blocks)
            .collect(),
        sequences,
        dropout: draw.dropout(queries).filter(|_| has_dropout),
    };
    draw.align();
    let sharpness = draw.pick(&[1.0, 10.0]);
    let qkv = [
        &draw.shaped(&[queries, heads * head_dim], |x| x * sharpness)?,
        &draw.tensor(&[keys, kv_heads * head_dim])?,
        &draw.tensor(&[keys, kv_heads * value_dim])?,
    ];
    let attended = kernels.attention(qkv, shape)?;
    let dy = draw.tensor(attended.output.dims())?;
    let grads = kernels.attention_backward(&dy, qkv, &attended.saved, shape)?;
    Ok(grads
        .qkv
        .into_iter()
        .chain(grads.bias)
        .chain(grads.sinks)
        .chain([attended.output])
        .collect())
}

pub(super) fn convolution(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    [rows, width, taps]: [usize; 3],
) -> Result<Vec<Tensor>> {
    let positions = Vec::from_iter([2, rows as u32, 1, 5].into_iter().flat_map(|length| 0..length));
    let x = draw.tensor(&[positions.len(), width])?;
    let dy = draw.tensor(x.dims())?;
    let weight = draw.tensor(&[width, taps])?;
    let grad = draw.state(weight.dims(), |x| x)?;
    Ok(vec![
        kernels.convolve(&x, &weight, None, &positions)?,
        kernels.convolve(&x, &weight, Some(&draw.tensor(&[width])?), &positions)?,
        kernels.convolve_backward(&dy, &x, &weight, &positions, None)?,
        kernels.convolve_backward(&dy, &x, &weight, &positions, Some(&grad))?,
        grad,
    ])
}

fn recurrence_inputs(
    draw: &mut Draw,
    settings: RecurrenceSettings,
    rows: usize,
) -> Result<RecurrenceInputs<Tensor>> {
    let RecurrenceSettings { heads, key_heads, key_dim, value_dim, is_delta_rule } = settings;
    // Longer keys would make the delta rule diverge.
    let shortened = |x| x / (key_dim as f32).sqrt();
    let slowness = draw.pick(&[0.0, 4.0]);
    Ok(RecurrenceInputs {
        queries: draw.tensor(&[rows, key_heads * key_dim])?,
        keys: draw.shaped(&[rows, key_heads * key_dim], shortened)?,
        values: draw.tensor(&[rows, heads * value_dim])?,
        steps: draw.shaped(&[rows, heads], |x| 2.0 * x)?,
        strengths: is_delta_rule.then(|| draw.shaped(&[rows, heads], |x| 3.0 * x)).transpose()?,
        a_log: draw.tensor(&[heads])?,
        dt_bias: draw.shaped(&[heads], |x| x - slowness)?,
    })
}

pub(super) fn recurrence(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    settings: RecurrenceSettings,
    rows: usize,
) -> Result<Vec<Tensor>> {
    let shape =
        RecurrenceShape { settings, sequences: vec![0..3, 3..3 + rows, 3 + rows..4 + rows] };
    let inputs = recurrence_inputs(draw, settings, rows + 4)?;
    let grads =
        kernels.recurrence_backward(&draw.tensor(inputs.values.dims())?, &inputs, &shape)?;
    let mut results = vec![
        kernels.recurrence(&inputs, &shape, None)?,
        grads.a_log.clone(),
        grads.dt_bias.clone(),
    ];
    results.extend(grads.activations());

    let shape = RecurrenceShape { sequences: shape.sequences[..1].to_vec(), ..shape };
    let state = draw.state(&<[usize; 2]>::from(shape.state_dims()), |x| x)?;
    results.push(kernels.recurrence(
        &recurrence_inputs(draw, settings, 3)?,
        &shape,
        Some(&state),
    )?);
    results.push(state);
    Ok(results)
}
