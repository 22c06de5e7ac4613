//! The keys and values of the tokens so far, for generation.

use candle_core::{Result, Tensor};

#[derive(Default)]
pub struct KvCache {
    pub(crate) layers: Vec<[GrowingRows; 2]>,
}

impl KvCache {
    /// The number of tokens that it holds.
    pub fn tokens(&self) -> usize {
        self.layers.first().map_or(0, |[keys, _]| keys.len)
    }
}

/// A matrix with spare rows, which double when they run out.
#[derive(Default)]
pub(crate) struct GrowingRows {
    buffer: Option<Tensor>,
    len: usize,
}

impl GrowingRows {
    /// Appends `rows`, and returns all rows so far.
    pub fn append(&mut self, rows: &Tensor) -> Result<Tensor> {
        let (added, width) = rows.dims2()?;
        let len = self.len + added;
        let buffer = match self.buffer.take() {
            Some(buffer) if buffer.dim(0)? >= len => buffer,
            full => {
                let larger = Tensor::zeros((2 * len, width), rows.dtype(), rows.device())?;
                full.iter().try_for_each(|full| larger.slice_set(full, 0, 0))?;
                larger
            }
        };
        buffer.slice_set(rows, 0, self.len)?;
        self.len = len;
        self.buffer.insert(buffer).narrow(0, 0, len)
    }
}
