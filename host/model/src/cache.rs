//! The keys and values of the tokens so far, for generation.
//!
//! candle-nn's cache copies with Candle's own kernels, which the tuned GPU path must not launch.

use std::collections::HashMap;

use candle_core::{Result, Tensor};
use recipec_graph::{Rows, ValueId};
use recipec_ops::{Backend, Op, Var};

/// It is kept by value, so layers that share keys also share their rows.
#[derive(Default)]
pub struct KvCache {
    own: HashMap<ValueId, GrowingRows>,
    source: HashMap<ValueId, Var>,
    pub(crate) tokens: usize,
    /// The tokens that the encoder has read.
    pub(crate) source_len: usize,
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
        Ok(Self { own, source: self.source.clone(), ..*self })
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
