//! Seeded inputs for a comparison. The same seed gives the same numbers on every device.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use recipec_graph::nf4;
use recipec_plan::random::Key;

use crate::{Backend, Dropout};

pub(super) const DROPOUT: f64 = 0.25;

pub(super) struct Draw<'a> {
    backend: &'a Backend,
    key: Key,
    /// Tensors start this far inside their storage, as slices of a larger buffer do.
    offset: usize,
}

impl<'a> Draw<'a> {
    /// Odd seeds give tensors that are not aligned for vector loads.
    pub fn new(backend: &'a Backend, seed: u64) -> Self {
        Self { backend, key: Key::new(seed), offset: if seed.is_multiple_of(2) { 64 } else { 3 } }
    }

    /// For the kernels that rely on what the engine guarantees.
    pub fn align(&mut self) {
        self.offset = 64;
    }

    fn next(&mut self) -> Key {
        self.key = self.key.with(0);
        self.key.with(1)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.next().bits() as usize % choices.len()]
    }

    pub fn numbers(&mut self, count: usize, shape: impl Fn(f32) -> f32) -> Vec<f32> {
        let key = self.next();
        (0..count as u64).map(|index| shape(2.0 * key.with(index).uniform() as f32 - 1.0)).collect()
    }

    fn placed(
        &mut self,
        dims: &[usize],
        dtype: DType,
        shape: impl Fn(f32) -> f32,
    ) -> Result<Tensor> {
        let count = dims.iter().product();
        let whole = Tensor::new(self.numbers(self.offset + count, shape), &Device::Cpu)?;
        whole
            .to_dtype(dtype)?
            .to_device(self.backend.device())?
            .narrow(0, self.offset, count)?
            .reshape(dims)
    }

    /// An activation or a weight, from numbers between -1 and 1 that go through `shape`.
    pub fn shaped(&mut self, dims: &[usize], shape: impl Fn(f32) -> f32) -> Result<Tensor> {
        self.placed(dims, self.backend.dtype(), shape)
    }

    pub fn tensor(&mut self, dims: &[usize]) -> Result<Tensor> {
        self.shaped(dims, |x| x)
    }

    /// A gradient's buffer, or a part of the optimizer's state.
    pub fn state(&mut self, dims: &[usize], shape: impl Fn(f32) -> f32) -> Result<Tensor> {
        self.placed(dims, DType::F32, shape)
    }

    pub fn words(&self, words: Vec<u32>) -> Result<Tensor> {
        let whole = [vec![0; self.offset], words].concat();
        Tensor::new(&whole[..], self.backend.device())?.narrow(
            0,
            self.offset,
            whole.len() - self.offset,
        )
    }

    /// A row of words for each of `count` matrices, whose numbers are of about that `size`.
    /// Random bits are codes too, but no numbers.
    pub fn four_bits(&mut self, count: usize, layout: nf4::Layout, size: f32) -> Result<Tensor> {
        let is_plain = layout.scales == nf4::Scales::Plain;
        let end = if is_plain { layout.codes().end } else { layout.scale_words().end };
        let (bytes, mut all) = (layout.codes().start..end, Vec::new());
        for _ in 0..count {
            let mut numbers = self.numbers(layout.words(), |x| x);
            numbers[nf4::VALUES].iter_mut().for_each(|value| *value *= size);
            let mut words = Vec::from_iter(numbers.into_iter().map(f32::to_bits));
            words.splice(bytes.clone(), self.ids(bytes.len(), 1 << 32));
            all.extend(words);
        }
        self.words(all)?.reshape((count, ()))
    }

    /// The last is the largest that there can be.
    pub fn ids(&mut self, count: usize, below: usize) -> Vec<u32> {
        let random = (1..count).map(|_| self.next().bits() as usize % below);
        random.chain([below - 1]).map(|id| id as u32).collect()
    }

    pub fn dropout(&mut self, rows: usize) -> Option<Dropout> {
        Dropout::new(DROPOUT, &self.keys(rows), self.next())
    }

    pub fn keys(&mut self, count: usize) -> Arc<[Key]> {
        (0..count).map(|_| self.next()).collect()
    }
}
