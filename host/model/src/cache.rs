//! What generation keeps of the tokens so far: keys and values, and the states of recurrences.
//!
//! candle-nn's cache copies with Candle's own kernels, which the tuned GPU path must not launch.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use recipec_data::Sample;
use recipec_graph::{Rows, ValueId};
use recipec_ops::{Backend, Op, Var};

use crate::sequences::ranges;

const LEAST_SPARE_ROWS: usize = 32;

/// Of several sequences. Matrices are kept by value, so layers that share keys also share their rows.
pub struct KvCache {
    /// Each has a run of rows for each sequence.
    own: HashMap<ValueId, Tensor>,
    source: HashMap<ValueId, Tensor>,
    source_rows: usize,
    pub(crate) tracks: Vec<Track>,
}

/// One sequence.
#[derive(Clone, Default)]
pub(crate) struct Track {
    /// Its rows of the matrices, of which the first `tokens` are filled.
    pub room: Range<usize>,
    pub tokens: usize,
    /// Its rows of what the encoder has read.
    pub source: Range<usize>,
    /// Where multi-axis positions go on from.
    pub next_time: u32,
    /// All that it was given, if that may have to be read again.
    pub history: Option<Sample>,
    /// By convolution, the last rows of its input.
    recent: HashMap<ValueId, Tensor>,
    /// By recurrence.
    states: HashMap<ValueId, Tensor>,
}

impl KvCache {
    /// For sequences whose first pieces have about these lengths.
    pub fn new(lengths: &[usize]) -> Self {
        let track = |room| Track { room, ..Track::default() };
        let tracks = rooms(lengths).into_iter().map(track).collect();
        Self { own: HashMap::new(), source: HashMap::new(), source_rows: 0, tracks }
    }

    pub fn tokens(&self, sequence: usize) -> usize {
        self.tracks[sequence].tokens
    }

    /// Forgets a sequence's tokens.
    pub fn restart(&mut self, sequence: usize) {
        let track = &mut self.tracks[sequence];
        *track = Track { room: track.room.clone(), ..Track::default() };
    }

    /// Keeps these sequences, in this order. One that is named twice can go on in two ways.
    pub fn select(&mut self, backend: &Backend, sequences: &[usize]) -> Result<()> {
        self.copy_tracks(sequences)?;
        let lengths = Vec::from_iter(self.tracks.iter().map(|track| track.tokens));
        self.rearrange(backend, rooms(&lengths))
    }

    /// Has every sequence go on from the tokens of the first, which fit in the room of each.
    pub fn repeat_first(&mut self, backend: &Backend) -> Result<()> {
        let rooms = Vec::from_iter(self.tracks.iter().map(|track| track.room.clone()));
        self.copy_tracks(&vec![0; rooms.len()])?;
        self.rearrange(backend, rooms)
    }

    fn copy_tracks(&mut self, sequences: &[usize]) -> Result<()> {
        self.tracks = sequences.iter().map(|&number| self.tracks[number].clone()).collect();
        for state in self.tracks.iter_mut().flat_map(|track| track.states.values_mut()) {
            *state = state.copy()?;
        }
        Ok(())
    }

    fn rows(&self) -> usize {
        self.tracks.last().map_or(0, |track| track.room.end)
    }

    /// Before a pass in which each of `sequences` reads its piece.
    pub(crate) fn admit(
        &mut self,
        backend: &Backend,
        sequences: &[usize],
        pieces: &[Sample],
    ) -> Result<()> {
        let mut lengths = Vec::from_iter(self.tracks.iter().map(|track| track.tokens));
        for (&number, piece) in sequences.iter().zip(pieces) {
            lengths[number] += piece.tokens.len();
            if !piece.source.is_empty() {
                let start = self.source_rows;
                self.source_rows += piece.source.len();
                self.tracks[number].source = start..self.source_rows;
            }
        }
        let fits = self.tracks.iter().zip(&lengths).all(|(track, &len)| len <= track.room.len());
        if fits { Ok(()) } else { self.rearrange(backend, rooms(&lengths)) }
    }

    /// Moves the sequences to these `rooms`, in new matrices.
    fn rearrange(&mut self, backend: &Backend, rooms: Vec<Range<usize>>) -> Result<()> {
        let mut origins = Vec::new();
        for (track, room) in self.tracks.iter_mut().zip(rooms) {
            origins.extend((track.room.start as u32..).take(track.tokens));
            origins.resize(room.end, 0);
            track.room = room;
        }
        for matrix in self.own.values_mut() {
            *matrix = backend.kernels(Op::Embedding).gather_rows(matrix, &origins)?;
        }
        Ok(())
    }

    /// All sequences' rows of a value. `new` are those of this pass, if it has any, which go to `places`.
    pub(crate) fn all_rows(
        &mut self,
        backend: &Backend,
        (id, rows): (ValueId, Rows),
        new: Option<Var>,
        places: &[u32],
    ) -> Result<Option<Var>> {
        let kernels = backend.kernels(Op::Copy);
        if rows == Rows::Source {
            let known = self.source.get(&id).cloned();
            // Another layer may have added them.
            let is_due = known.as_ref().is_none_or(|known| known.dims()[0] < self.source_rows);
            if let Some(new) = new.filter(|_| is_due) {
                let parts = Vec::from_iter(known.into_iter().chain([new.value().clone()]));
                self.source.insert(id, kernels.join_rows(&parts)?);
            }
            return Ok(self.source.get(&id).cloned().map(Var::constant));
        }
        let Some(new) = new else { return Ok(None) };
        let new = new.value();
        let matrix = match self.own.get(&id) {
            Some(matrix) => matrix.clone(),
            None => Tensor::zeros((self.rows(), new.dim(1)?), new.dtype(), new.device())?,
        };
        kernels.put_rows(&matrix, places, new)?;
        Ok(Some(Var::constant(self.own.entry(id).or_insert(matrix).clone())))
    }
}

/// With half as much again to spare, so that copying costs a few rows for each token.
fn rooms(lengths: &[usize]) -> Vec<Range<usize>> {
    let sizes = Vec::from_iter(lengths.iter().map(|len| len + LEAST_SPARE_ROWS.max(len / 2)));
    ranges(&sizes).collect()
}

impl Track {
    /// `new` after the rows that came just before, of which it keeps `count` for the next piece.
    pub fn after_recent(
        &mut self,
        backend: &Backend,
        id: ValueId,
        new: &Tensor,
        count: usize,
    ) -> Result<Tensor> {
        let parts = Vec::from_iter(self.recent.remove(&id).into_iter().chain([new.clone()]));
        let kernels = backend.kernels(Op::Copy);
        let all = kernels.join_rows(&parts)?;
        let kept = count.min(all.dim(0)?);
        if kept > 0 {
            // A view would hold on to a whole prompt.
            let copy = Tensor::zeros((kept, all.dim(1)?), all.dtype(), all.device())?;
            kernels.set_rows(&copy, 0, &all.narrow(0, all.dim(0)? - kept, kept)?)?;
            self.recent.insert(id, copy);
        }
        Ok(all)
    }

    /// It starts as zeros, and is updated in place.
    pub fn state(
        &mut self,
        backend: &Backend,
        id: ValueId,
        dims: (usize, usize),
    ) -> Result<Tensor> {
        if let Some(state) = self.states.get(&id) {
            return Ok(state.clone());
        }
        let zeros = Tensor::zeros(dims, DType::F32, backend.device())?;
        Ok(self.states.entry(id).or_insert(zeros).clone())
    }
}
