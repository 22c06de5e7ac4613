//! What generation keeps of the tokens so far: keys and values, and the states of recurrences.
//!
//! candle-nn's cache copies with Candle's own kernels, which the tuned GPU path must not launch.

use std::collections::HashMap;

use candle_core::{DType, Result, Tensor};
use recipec_data::Sample;
use recipec_graph::{Rows, ValueId};
use recipec_ops::{Backend, Op, Var};

/// It is kept by value, so layers that share keys also share their rows.
#[derive(Default)]
pub struct KvCache {
    own: HashMap<ValueId, GrowingRows>,
    source: HashMap<ValueId, Var>,
    /// By convolution, the last rows of its input.
    recent: HashMap<ValueId, Tensor>,
    /// By recurrence.
    states: HashMap<ValueId, Tensor>,
    /// All that it was given, if that may have to be read again.
    pub(crate) history: Option<Sample>,
    pub(crate) tokens: usize,
    /// The tokens that the encoder has read.
    pub(crate) source_len: usize,
    /// Where multi-axis positions go on from.
    pub(crate) next_time: u32,
}

impl KvCache {
    /// The number of tokens that it holds.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// A copy that can go on differently.
    pub fn fork(&self) -> Result<Self> {
        let copy = |(&id, rows): (&ValueId, &GrowingRows)| {
            Ok((id, GrowingRows { buffer: rows.buffer.copy()?, len: rows.len }))
        };
        let own = self.own.iter().map(copy).collect::<Result<_>>()?;
        let states = self.states.iter().map(|(&id, state)| Ok((id, state.copy()?)));
        Ok(Self {
            own,
            source: self.source.clone(),
            recent: self.recent.clone(),
            states: states.collect::<Result<_>>()?,
            history: self.history.clone(),
            ..*self
        })
    }

    /// `new` after the rows that came just before, of which it keeps `count` for the next piece.
    pub(crate) fn after_recent(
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
    pub(crate) fn state(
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

    /// The rows of a value in all pieces so far. `new` are those of this piece, if it has any.
    pub(crate) fn all_rows(
        &mut self,
        backend: &Backend,
        id: ValueId,
        rows: Rows,
        new: Option<Var>,
    ) -> Result<Option<Var>> {
        if rows == Rows::Source {
            self.source.extend(new.map(|new| (id, new)));
            return Ok(self.source.get(&id).cloned());
        }
        let Some(new) = new else { return Ok(None) };
        let empty = GrowingRows { buffer: new.value().narrow(0, 0, 0)?, len: 0 };
        let known = self.own.entry(id).or_insert(empty);
        if known.len == self.tokens {
            known.append(backend, new.value())?;
        }
        Ok(Some(Var::constant(known.buffer.narrow(0, 0, known.len)?)))
    }
}

/// A matrix with spare rows, which double when they run out.
struct GrowingRows {
    buffer: Tensor,
    len: usize,
}

impl GrowingRows {
    fn append(&mut self, backend: &Backend, rows: &Tensor) -> Result<()> {
        let kernels = backend.kernels(Op::Copy);
        let (added, width) = rows.dims2()?;
        if self.buffer.dim(0)? < self.len + added {
            let larger =
                Tensor::zeros((2 * (self.len + added), width), rows.dtype(), rows.device())?;
            if self.len > 0 {
                kernels.set_rows(&larger, 0, &self.buffer)?;
            }
            self.buffer = larger;
        }
        kernels.set_rows(&self.buffer, self.len, rows)?;
        self.len += added;
        Ok(())
    }
}
