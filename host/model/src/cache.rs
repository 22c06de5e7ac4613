//! The keys and values of the tokens so far, for generation.

use candle_core::{Result, Tensor};
use recipec_ops::{Backend, Op, Var};

#[derive(Default)]
pub struct KvCache {
    pub(crate) layers: Vec<BlockCache>,
    /// The tokens that the encoder has read.
    pub(crate) source_len: usize,
}

/// Keys and values.
#[derive(Default)]
pub(crate) struct BlockCache {
    pub own: [GrowingRows; 2],
    pub source: Option<[Var; 2]>,
}

impl KvCache {
    /// The number of tokens that it holds.
    pub fn tokens(&self) -> usize {
        self.layers.first().map_or(0, |layer| layer.own[0].len)
    }

    /// A copy that can go on differently.
    pub fn fork(&self) -> Result<Self> {
        let copy = |rows: &GrowingRows| {
            rows.buffer
                .as_ref()
                .map(Tensor::copy)
                .transpose()
                .map(|buffer| GrowingRows { buffer, len: rows.len })
        };
        let layer = |BlockCache { own: [keys, values], source }: &BlockCache| {
            Ok(BlockCache { own: [copy(keys)?, copy(values)?], source: source.clone() })
        };
        Ok(Self {
            layers: self.layers.iter().map(layer).collect::<Result<_>>()?,
            source_len: self.source_len,
        })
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
    pub fn append(&mut self, backend: &Backend, rows: &Tensor) -> Result<Tensor> {
        let kernels = backend.kernels(Op::Copy);
        let (added, width) = rows.dims2()?;
        let len = self.len + added;
        let buffer = match self.buffer.take() {
            Some(buffer) if buffer.dim(0)? >= len => buffer,
            full => {
                let larger = Tensor::zeros((2 * len, width), rows.dtype(), rows.device())?;
                full.iter().try_for_each(|full| kernels.set_rows(&larger, 0, full))?;
                larger
            }
        };
        kernels.set_rows(&buffer, self.len, rows)?;
        self.len = len;
        self.buffer.insert(buffer).narrow(0, 0, len)
    }
}
