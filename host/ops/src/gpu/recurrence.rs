//! Launches the kernels of `kernels/recurrence.cu`.

use candle_core::{Result, Tensor};

use super::Argument::{In, Int, Out};
use super::launching::{THREADS, WARP, count, input, int, narrowed, output};
use super::{Argument, Driver, TunedGpu};
use crate::recurrence::chunks;
use crate::{RecurrenceInputs, RecurrenceShape};

const CHUNK: usize = 32;
const WIDTHS: [usize; 3] = [64, 128, 256];
/// The columns of a state that one block takes through the tokens.
const BLOCK_COLUMNS: usize = 16;
const SWEEP_THREADS: usize = 8 * BLOCK_COLUMNS;
/// Of `ChunkMemory`.
const CHUNK_BYTES: usize = (WARP + 2 * CHUNK * CHUNK + 4 * CHUNK) * size_of::<f32>();

/// The width of the kernels that take these keys, or why there are none.
pub(super) fn width_for(key_dim: usize) -> std::result::Result<usize, String> {
    let width = WIDTHS.into_iter().find(|&width| width >= key_dim);
    width.ok_or_else(|| "the tuned recurrence needs keys of up to 256 numbers".to_owned())
}

/// What every kernel of one pass is given.
struct Shared<'a> {
    inputs: &'a RecurrenceInputs<Tensor>,
    shape: &'a RecurrenceShape,
    log_decays: Tensor,
    strengths: Tensor,
    /// For each sequence: its first row, its rows and its first chunk.
    sequences: Tensor,
    /// For each chunk: its first row, its rows, and whether another follows.
    chunks: Vec<u32>,
}

impl Shared<'_> {
    /// `RECURRENCE_PARAMETERS`.
    fn arguments<'a>(&'a self, work: &'a Tensor) -> Result<[Argument<'a>; 11]> {
        let settings = self.shape.settings;
        Ok([
            input(&self.inputs.queries),
            input(&self.inputs.keys),
            input(&self.inputs.values),
            input(&self.log_decays),
            input(&self.strengths),
            input(work),
            int(settings.heads)?,
            int(settings.key_heads)?,
            int(settings.key_dim)?,
            int(settings.value_dim)?,
            Int(settings.is_delta_rule.into()),
        ])
    }
}

impl<D: Driver> TunedGpu<D> {
    fn open_gates<'a>(
        &self,
        inputs: &'a RecurrenceInputs<Tensor>,
        shape: &'a RecurrenceShape,
    ) -> Result<Shared<'a>> {
        let numbers = inputs.steps.elem_count();
        let (log_decays, strengths) = (self.empty_f32(numbers)?, self.empty_f32(numbers)?);
        let arguments = [
            output(&log_decays),
            output(&strengths),
            input(&inputs.steps),
            In(inputs.strengths.as_ref()),
            input(&inputs.a_log),
            input(&inputs.dt_bias),
            count(numbers),
            int(shape.settings.heads)?,
        ];
        self.launch_threads("open_gates", numbers, &arguments)?;

        let (mut sequences, mut all_chunks) = (Vec::new(), Vec::new());
        for rows in &shape.sequences {
            sequences.extend([rows.start, rows.len(), all_chunks.len() / 3]);
            for chunk in chunks(rows.clone(), CHUNK) {
                all_chunks.extend([chunk.start, chunk.len(), (chunk.end < rows.end).into()]);
            }
        }
        let table =
            |numbers: Vec<usize>| numbers.into_iter().map(narrowed).collect::<Result<Vec<u32>>>();
        let sequences = self.table(&table(sequences)?)?;
        Ok(Shared { inputs, shape, log_decays, strengths, sequences, chunks: table(all_chunks)? })
    }

    /// `own` are the arguments that come before `RECURRENCE_PARAMETERS`.
    fn sweep(&self, kernel: &str, width: usize, own: [Argument; 4], shared: &Shared) -> Result<()> {
        let RecurrenceShape { settings, sequences } = shared.shape;
        let blocks = [sequences.len() * settings.heads, settings.value_dim.div_ceil(BLOCK_COLUMNS)];
        let arguments = [&own[..], &shared.arguments(&shared.sequences)?].concat();
        self.launch(&format!("{kernel}_{width}"), blocks, SWEEP_THREADS, 0, &arguments)
    }

    pub(super) fn recur(
        &self,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
        carried: Option<&Tensor>,
        width: usize,
    ) -> Result<Tensor> {
        let out = self.empty(inputs.values.shape())?;
        let own = [output(&out), Out(None), Out(None), Out(carried)];
        self.sweep("sweep", width, own, &self.open_gates(inputs, shape)?)?;
        Ok(out)
    }

    pub(super) fn recur_back(
        &self,
        dy: &Tensor,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
        width: usize,
    ) -> Result<RecurrenceInputs<Tensor>> {
        let (settings, shared) = (shape.settings, self.open_gates(inputs, shape)?);
        let blocks = shared.chunks.len() / 3 * settings.heads;
        let state_numbers = blocks * settings.key_dim * settings.value_dim;
        let (starts, dends) = (self.empty_f32(state_numbers)?, self.empty_f32(state_numbers)?);
        let (errors, dwritten) =
            (self.empty_f32(dy.elem_count())?, self.empty_f32(dy.elem_count())?);
        let values = self.empty(dy.shape())?;
        self.sweep(
            "sweep",
            width,
            [Out(None), output(&errors), output(&starts), Out(None)],
            &shared,
        )?;
        let own = [output(&values), output(&dwritten), output(&dends), input(dy)];
        self.sweep("sweep_back", width, own, &shared)?;

        let gates = inputs.steps.elem_count();
        let [dqueries, dkeys, dlog_decays, dstrengths] =
            [settings.key_dim, settings.key_dim, 1, 1].map(|width| self.empty_f32(gates * width));
        let results = [dqueries?, dkeys?, dlog_decays?, dstrengths?];
        let work = self.table(&shared.chunks)?;
        let sources = [dy, &errors, &dwritten, &starts, &dends].map(input);
        let arguments =
            [&results.each_ref().map(output)[..], &sources, &shared.arguments(&work)?].concat();
        self.launch("differentiate_chunks", [blocks, 1], THREADS, CHUNK_BYTES, &arguments)?;

        let [dqueries, dkeys, dlog_decays, dstrengths] = results;
        let like_steps = || self.empty(inputs.steps.shape());
        let (steps, a_log) = (like_steps()?, like_steps()?);
        let strengths = inputs.strengths.as_ref().map(|_| like_steps()).transpose()?;
        let arguments = [
            &[output(&steps), Out(strengths.as_ref()), output(&a_log)][..],
            &[&dlog_decays, &dstrengths, &shared.log_decays, &shared.strengths].map(input),
            &[&inputs.steps, &inputs.a_log, &inputs.dt_bias].map(input),
            &[count(gates), int(settings.heads)?],
        ];
        self.launch_threads("differentiate_gates", gates, &arguments.concat())?;
        let queries = self.sum_groups(&dqueries, &inputs.queries, shape)?;
        let keys = self.sum_groups(&dkeys, &inputs.keys, shape)?;
        Ok(RecurrenceInputs {
            queries,
            keys,
            values,
            dt_bias: steps.clone(),
            steps,
            strengths,
            a_log,
        })
    }

    /// Adds up the gradients of the heads that share a key head of `like`.
    fn sum_groups(&self, grads: &Tensor, like: &Tensor, shape: &RecurrenceShape) -> Result<Tensor> {
        let (out, width) = (self.empty(like.shape())?, shape.settings.key_dim);
        let groups = like.elem_count() / width;
        let arguments =
            [output(&out), input(grads), count(groups), int(width)?, int(shape.heads_per_key())?];
        self.launch_packs("sum_groups", (groups, width), &arguments)?;
        Ok(out)
    }
}
