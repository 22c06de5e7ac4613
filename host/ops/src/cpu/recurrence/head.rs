//! One head of one sequence. The state is kept only where a chunk starts. Within a chunk, the
//! gradients of queries, keys and decays are products of matrices.

use std::ops::Range;

use ndarray::{Array2, ArrayView1, ArrayView2, ArrayViewMut2, Axis, s};

use super::state::{LANES, State, add_scaled, load, scaled, store};
use crate::cpu::blocks::rows_of;
use crate::cpu::matmul::{Store, Threads, matmul};
use crate::cpu::simd::{exp, sum_of, vectorised};
use crate::recurrence::chunks;

const CHUNK: usize = 64;

pub(super) struct Head<'a> {
    pub queries: ArrayView2<'a, f32>,
    pub keys: ArrayView2<'a, f32>,
    pub values: ArrayView2<'a, f32>,
    pub log_decays: Vec<f32>,
    pub strengths: Vec<f32>,
    pub is_delta_rule: bool,
}

/// Those of the queries and keys are added to, since heads share them.
pub(super) struct Gradients<'a> {
    pub queries: ArrayViewMut2<'a, f32>,
    pub keys: ArrayViewMut2<'a, f32>,
    pub values: ArrayViewMut2<'a, f32>,
    /// Two columns: of the log-decay, and of the strength.
    pub gates: ArrayViewMut2<'a, f32>,
}

/// What a chunk's backward pass works from.
struct Chunk<'a> {
    rows: Range<usize>,
    start: &'a State,
    end: &'a State,
    /// The gradient of `end`.
    dend: &'a State,
    dy: ArrayView2<'a, f32>,
    errors: ArrayView2<'a, f32>,
    /// The gradient of each error times its strength.
    dwritten: ArrayView2<'a, f32>,
}

#[inline(always)]
fn line(x: ArrayView2<'_, f32>, row: usize) -> &[f32] {
    x.index_axis_move(Axis(0), row).to_slice().expect("a row's numbers are adjacent")
}

#[inline(always)]
fn line_mut<'a>(x: &'a mut ArrayViewMut2<f32>, row: usize) -> &'a mut [f32] {
    x.row_mut(row).into_slice().expect("a row's numbers are adjacent")
}

fn dot(a: ArrayView2<f32>, b: ArrayView2<f32>, row: usize) -> f32 {
    sum_of([line(a, row), line(b, row)], |[a, b]| a * b)
}

fn product(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
    let mut out = Array2::zeros((a.nrows(), b.ncols()));
    matmul(out.view_mut(), a, b, Store::Overwrite, Threads::One);
    out
}

fn add_product(out: &mut Array2<f32>, a: ArrayView2<f32>, b: ArrayView2<f32>) {
    matmul(out.view_mut(), a, b, Store::Add, Threads::One);
}

fn times_rows(mut x: Array2<f32>, factors: impl Iterator<Item = f32>) -> Array2<f32> {
    x.rows_mut().into_iter().zip(factors).for_each(|(mut row, factor)| row *= factor);
    x
}

impl Head<'_> {
    pub fn zero_state(&self) -> State {
        State::zero(self.keys.ncols(), self.values.ncols())
    }

    pub fn forward(&self, state: &mut State, mut out: ArrayViewMut2<f32>) {
        for rows in chunks(0..self.keys.nrows(), CHUNK) {
            self.sweep::<true>(state, rows, &mut out);
        }
    }

    /// Takes the state through `rows`, and writes their outputs or else their errors.
    fn sweep<const READS: bool>(
        &self,
        state: &mut State,
        rows: Range<usize>,
        out: &mut ArrayViewMut2<f32>,
    ) {
        vectorised(
            #[inline(always)]
            || {
                for start in (0..self.values.ncols()).step_by(LANES) {
                    let [mut known] = state.step(start, 1.0, [], [line(self.keys, rows.start)]);
                    for row in rows.clone() {
                        let decay = exp(self.log_decays[row]);
                        let mut error = load(line(self.values, row), start);
                        if self.is_delta_rule {
                            add_scaled(&mut error, &known, -decay);
                        }
                        let write = [(line(self.keys, row), scaled(error, self.strengths[row]))];
                        let (query, next_key) =
                            (line(self.queries, row), line(self.keys, (row + 1).min(rows.end - 1)));
                        let mut result = error;
                        match (READS, self.is_delta_rule) {
                            (true, true) => {
                                [result, known] = state.step(start, decay, write, [query, next_key])
                            }
                            (true, false) => [result] = state.step(start, decay, write, [query]),
                            (false, true) => [known] = state.step(start, decay, write, [next_key]),
                            (false, false) => [] = state.step(start, decay, write, []),
                        }
                        store(line_mut(out, row), start, result);
                    }
                }
            },
        );
    }

    /// Takes the state's gradient back through `rows`, and returns that of what each wrote.
    fn sweep_back(
        &self,
        dstate: &mut State,
        rows: Range<usize>,
        dy: ArrayView2<f32>,
    ) -> Array2<f32> {
        let mut dwritten = Array2::zeros((rows.len(), dy.ncols()));
        let out = &mut dwritten.view_mut();
        vectorised(
            #[inline(always)]
            || {
                for start in (0..dy.ncols()).step_by(LANES) {
                    // What the token after this one has left to do.
                    let (mut decay, mut correction) =
                        (1.0, (line(self.keys, rows.start), [0.0; LANES]));
                    for row in rows.clone().rev() {
                        let key = line(self.keys, row);
                        let read = (line(self.queries, row), load(line(dy, row), start));
                        let [own] = match self.is_delta_rule {
                            true => dstate.step(start, decay, [correction, read], [key]),
                            false => dstate.step(start, decay, [read], [key]),
                        };
                        store(line_mut(out, row - rows.start), start, own);
                        decay = exp(self.log_decays[row]);
                        if self.is_delta_rule {
                            correction = (key, scaled(own, -self.strengths[row] * decay));
                        }
                    }
                    dstate.step(start, decay, [correction], []);
                }
            },
        );
        dwritten
    }

    pub fn backward(&self, dy: ArrayView2<f32>, grads: &mut Gradients) {
        let chunks = chunks(0..dy.nrows(), CHUNK);
        let mut errors = Array2::zeros(dy.dim());
        let mut states = vec![self.zero_state()];
        for (number, rows) in chunks.iter().enumerate() {
            states.push(states[number].clone());
            self.sweep::<false>(&mut states[number + 1], rows.clone(), &mut errors.view_mut());
        }
        let mut dstate = self.zero_state();
        for (number, rows) in chunks.into_iter().enumerate().rev() {
            let dend = dstate.clone();
            let dwritten = self.sweep_back(&mut dstate, rows.clone(), dy);
            let chunk = Chunk {
                start: &states[number],
                end: &states[number + 1],
                dend: &dend,
                dy: rows_of(dy.view(), &rows),
                errors: rows_of(errors.view(), &rows),
                dwritten: dwritten.view(),
                rows,
            };
            self.chunk_backward(&chunk, grads);
        }
    }

    fn chunk_backward(&self, chunk: &Chunk, grads: &mut Gradients) {
        let rows = &chunk.rows;
        let (queries, keys) = (rows_of(self.queries, rows), rows_of(self.keys, rows));
        let strengths = || self.strengths[rows.clone()].iter().copied();
        let decays = Decays::new(&self.log_decays[rows.clone()]);
        let written = times_rows(chunk.errors.to_owned(), strengths());
        let dvalues = times_rows(chunk.dwritten.to_owned(), strengths());

        let mut dwriters =
            times_rows(product(written.view(), chunk.dend.matrix().t()), decays.to_end());
        // The gradient of `readers`, which read the state `lag` tokens before their own write.
        let mut through_reads = |readers, dread: ArrayView2<f32>, lag| {
            let pairs = decays.between(product(dread, written.t()), lag);
            add_product(&mut dwriters, pairs.t(), readers);
            let mut dreaders =
                times_rows(product(dread, chunk.start.matrix().t()), decays.since_start());
            add_product(&mut dreaders, pairs.view(), keys);
            dreaders
        };
        let dqueries = through_reads(queries, chunk.dy, 0);
        let dreaders = match self.is_delta_rule {
            true => through_reads(keys, (-&dvalues).view(), 1),
            false => Array2::zeros(keys.dim()),
        };

        // A decay scales all that is read from then on, of what was written before.
        let (end, dend) = (chunk.end.matrix(), chunk.dend.matrix());
        let mut dlog_decay: f32 = (0..end.nrows()).map(|row| dot(end, dend, row)).sum();
        for row in (0..rows.len()).rev() {
            dlog_decay += dot(queries, dqueries.view(), row) - dot(keys, dwriters.view(), row)
                + dot(keys, dreaders.view(), row);
            let gates = [dlog_decay, dot(chunk.dwritten, chunk.errors, row)];
            grads.gates.row_mut(rows.start + row).assign(&ArrayView1::from(&gates));
        }
        let own = s![rows.clone(), ..];
        grads.queries.slice_mut(own).scaled_add(1.0, &dqueries);
        grads.keys.slice_mut(own).scaled_add(1.0, &(dwriters + dreaders));
        grads.values.slice_mut(own).assign(&dvalues);
    }
}

/// The sums of a chunk's log-decays so far. They are in f64, since their differences count.
struct Decays(Vec<f64>);

impl Decays {
    fn new(log_decays: &[f32]) -> Self {
        let running = |sum: &mut f64, log_decay: &f32| {
            *sum += f64::from(*log_decay);
            Some(*sum)
        };
        Self(log_decays.iter().scan(0.0, running).collect())
    }

    fn since_start(&self) -> impl Iterator<Item = f32> {
        self.0.iter().map(|&sum| exp(sum as f32))
    }

    fn to_end(&self) -> impl Iterator<Item = f32> {
        self.0.iter().map(|sum| exp((self.0[self.0.len() - 1] - sum) as f32))
    }

    /// Decays each row's numbers from their column's token to its own, and zeroes those that lie
    /// less than `lag` before it.
    fn between(&self, mut pairs: Array2<f32>, lag: usize) -> Array2<f32> {
        let view = &mut pairs.view_mut();
        vectorised(
            #[inline(always)]
            || {
                for (row, own) in self.0.iter().enumerate() {
                    let (earlier, later) = line_mut(view, row).split_at_mut(row + 1 - lag);
                    earlier
                        .iter_mut()
                        .zip(&self.0)
                        .for_each(|(pair, sum)| *pair *= exp((own - sum) as f32));
                    later.fill(0.0);
                }
            },
        );
        pairs
    }
}
