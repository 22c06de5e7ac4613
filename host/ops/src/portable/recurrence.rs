//! The gated recurrence, token by token as it is defined. The backward pass makes the states of
//! one chunk at a time again.

use candle_core::{Result, Tensor};

use super::activation::sigmoid;
use super::overwrite;
use crate::recurrence::chunks;
use crate::{RecurrenceInputs, RecurrenceShape};

const CHUNK: usize = 32;

/// Each is `[rows, heads, …]`. With a state of `[heads, value_dim, key_dim]`, a key is a row, a value
/// a column, and a gate a single number.
struct Tokens {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    strengths: Tensor,
    is_delta_rule: bool,
}

/// What a token does to the state.
struct Step {
    decayed: Tensor,
    error: Tensor,
    state: Tensor,
}

fn softplus(x: &Tensor) -> Result<Tensor> {
    // The second term takes out what rounding 1 + e has added, which would drown a small e.
    let e = x.abs()?.neg()?.exp()?;
    let sum = (&e + 1.0)?;
    x.relu()? + (sum.log()? - (((&sum - 1.0)? - e)? / &sum)?)?
}

impl Tokens {
    fn new(inputs: &RecurrenceInputs<Tensor>, shape: &RecurrenceShape) -> Result<Self> {
        let settings = shape.settings;
        let (rows, heads) = inputs.steps.dims2()?;
        let shared = |x: &Tensor| {
            x.reshape((rows, settings.key_heads, 1, settings.key_dim))?
                .repeat((1, 1, shape.heads_per_key(), 1))?
                .reshape((rows, heads, 1, settings.key_dim))
        };
        let sizes = softplus(&inputs.steps.broadcast_add(&inputs.dt_bias)?)?;
        let strengths = match &inputs.strengths {
            Some(strengths) => sigmoid(strengths, 1.0)?.0,
            None => sizes.clone(),
        };
        Ok(Self {
            queries: shared(&inputs.queries)?,
            keys: shared(&inputs.keys)?,
            values: inputs.values.reshape((rows, heads, settings.value_dim, 1))?,
            log_decays: sizes
                .broadcast_mul(&inputs.a_log.exp()?.neg()?)?
                .reshape((rows, heads, 1, 1))?,
            strengths: strengths.reshape((rows, heads, 1, 1))?,
            is_delta_rule: inputs.strengths.is_some(),
        })
    }

    fn zero_state(&self) -> Result<Tensor> {
        self.values.get(0)?.broadcast_mul(&self.keys.get(0)?)?.zeros_like()
    }

    fn step(&self, row: usize, state: &Tensor) -> Result<Step> {
        let key = self.keys.get(row)?;
        let decayed = state.broadcast_mul(&self.log_decays.get(row)?.exp()?)?;
        let mut error = self.values.get(row)?;
        if self.is_delta_rule {
            error = (error - read(&decayed, &key)?)?;
        }
        let written = error.broadcast_mul(&self.strengths.get(row)?)?;
        Ok(Step { state: (&decayed + written.broadcast_mul(&key)?)?, decayed, error })
    }

    /// Turns the gradient of the state after this row into that of the one before. It returns
    /// those of the row's query, key, value, log-decay and strength.
    fn step_back(
        &self,
        row: usize,
        step: &Step,
        dy: &Tensor,
        dstate: &mut Tensor,
    ) -> Result<[Tensor; 5]> {
        let (key, strength) = (self.keys.get(row)?, self.strengths.get(row)?);
        let after = (&*dstate + dy.broadcast_mul(&self.queries.get(row)?)?)?;
        let dwritten = read(&after, &key)?;
        let derror = dwritten.broadcast_mul(&strength)?;
        let mut dkey = read_back(&after, &step.error.broadcast_mul(&strength)?)?;
        let mut ddecayed = after;
        if self.is_delta_rule {
            dkey = (dkey - read_back(&step.decayed, &derror)?)?;
            ddecayed = (ddecayed - derror.broadcast_mul(&key)?)?;
        }
        *dstate = ddecayed.broadcast_mul(&self.log_decays.get(row)?.exp()?)?;
        Ok([
            read_back(&step.state, dy)?,
            dkey,
            derror,
            (ddecayed * &step.decayed)?.sum(2)?.sum(1)?,
            (dwritten * &step.error)?.sum(1)?,
        ])
    }
}

fn read(state: &Tensor, key: &Tensor) -> Result<Tensor> {
    state.broadcast_mul(key)?.sum_keepdim(2)
}

fn read_back(state: &Tensor, value: &Tensor) -> Result<Tensor> {
    state.broadcast_mul(value)?.sum_keepdim(1)
}

pub(super) fn forward(
    inputs: &RecurrenceInputs<Tensor>,
    shape: &RecurrenceShape,
    carried: Option<&Tensor>,
) -> Result<Tensor> {
    let tokens = Tokens::new(inputs, shape)?;
    let zero = tokens.zero_state()?;
    let mut outputs = Vec::new();
    for rows in &shape.sequences {
        let mut state =
            carried.map_or(Ok(zero.clone()), |carried| carried.reshape(zero.shape()))?;
        for row in rows.clone() {
            state = tokens.step(row, &state)?.state;
            outputs.push(read(&state, &tokens.queries.get(row)?)?.flatten_all()?);
        }
        if let Some(carried) = carried {
            overwrite(carried, &state.reshape(carried.shape())?)?;
        }
    }
    Tensor::stack(&outputs, 0)
}

pub(super) fn backward(
    dy: &Tensor,
    inputs: &RecurrenceInputs<Tensor>,
    shape: &RecurrenceShape,
) -> Result<RecurrenceInputs<Tensor>> {
    let tokens = Tokens::new(inputs, shape)?;
    let dy = dy.reshape(tokens.values.shape())?;
    let mut from_last = Vec::new();
    for rows in shape.sequences.iter().rev() {
        let chunks = chunks(rows.clone(), CHUNK);
        let mut starts = vec![tokens.zero_state()?];
        for chunk in &chunks {
            let start = starts[starts.len() - 1].clone();
            starts.push(
                chunk.clone().try_fold(start, |state, row| {
                    tokens.step(row, &state).map(|step| step.state)
                })?,
            );
        }
        let mut dstate = tokens.zero_state()?;
        for (chunk, start) in chunks.into_iter().zip(starts).rev() {
            let mut steps: Vec<Step> = Vec::new();
            for row in chunk.clone() {
                steps.push(tokens.step(row, steps.last().map_or(&start, |step| &step.state))?);
            }
            for (row, step) in chunk.zip(&steps).rev() {
                from_last.push(tokens.step_back(row, step, &dy.get(row)?, &mut dstate)?);
            }
        }
    }
    let stacked = |kind: usize| {
        let rows = Vec::from_iter(from_last.iter().rev().map(|grads| &grads[kind]));
        Tensor::stack(&rows, 0)?.flatten_from(1)
    };
    let of_key_heads = |kind| {
        let grouped = (from_last.len(), (), shape.heads_per_key(), shape.settings.key_dim);
        stacked(kind)?.reshape(grouped)?.sum(2)?.flatten_from(1)
    };

    let (dlog_decays, dstrengths) = (stacked(3)?, stacked(4)?);
    let mut dsizes = dlog_decays.broadcast_mul(&inputs.a_log.exp()?.neg()?)?;
    if inputs.strengths.is_none() {
        dsizes = (dsizes + &dstrengths)?;
    }
    let dsteps = (dsizes * sigmoid(&inputs.steps.broadcast_add(&inputs.dt_bias)?, 1.0)?.0)?;
    Ok(RecurrenceInputs {
        queries: of_key_heads(0)?,
        keys: of_key_heads(1)?,
        values: stacked(2)?,
        steps: dsteps.clone(),
        strengths: inputs
            .strengths
            .as_ref()
            .map(|x| dstrengths * sigmoid(x, 1.0)?.1)
            .transpose()?,
        a_log: (dlog_decays * tokens.log_decays.flatten_from(1)?)?,
        dt_bias: dsteps,
    })
}
