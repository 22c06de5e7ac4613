//! Borrows tensors' storage as slices, so that kernels can be plain functions.

use std::cell::Cell;
use std::ops::{Deref, Range};

use candle_core::{
    CpuStorage, DType, Device, Error, InplaceOp1, Layout, Result, Shape, Storage, Tensor,
};
use ndarray::{ArrayView2, ArrayViewMut2};

fn unsuitable() -> Error {
    Error::msg("a tuned CPU kernel needs contiguous f32 tensors on the CPU")
}

fn span(layout: &Layout) -> Result<Range<usize>> {
    layout.contiguous_offsets().map(|(start, end)| start..end).ok_or_else(unsuitable)
}

/// A tensor's numbers, which nothing can write to while this lives.
pub(super) struct Borrowed<Guard> {
    guard: Guard,
    span: Range<usize>,
}

impl<Guard: Deref<Target = Storage>> Deref for Borrowed<Guard> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &*self.guard {
            Storage::Cpu(CpuStorage::F32(numbers)) => &numbers[self.span.clone()],
            _ => unreachable!("`read` checked the storage"),
        }
    }
}

pub(super) fn read(tensor: &Tensor) -> Result<Borrowed<impl Deref<Target = Storage>>> {
    let (guard, layout) = tensor.storage_and_layout();
    match &*guard {
        Storage::Cpu(CpuStorage::F32(_)) => Ok(Borrowed { span: span(layout)?, guard }),
        _ => Err(unsuitable()),
    }
}

/// Lends a tensor of words for reading.
pub(super) fn read_words<T>(
    tensor: &Tensor,
    kernel: impl FnOnce(&[u32]) -> Result<T>,
) -> Result<T> {
    let (guard, layout) = tensor.storage_and_layout();
    match &*guard {
        Storage::Cpu(CpuStorage::U32(words)) => kernel(&words[span(layout)?]),
        _ => Err(unsuitable()),
    }
}

/// Lends a tensor's numbers for writing. Calls nest, for tensors that do not share storage.
pub(super) fn write(tensor: &Tensor, kernel: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    lend(tensor, |storage, span| match storage {
        CpuStorage::F32(numbers) => kernel(&mut numbers[span]),
        _ => Err(unsuitable()),
    })
}

pub(super) fn write_words(
    tensor: &Tensor,
    kernel: impl FnOnce(&mut [u32]) -> Result<()>,
) -> Result<()> {
    lend(tensor, |storage, span| match storage {
        CpuStorage::U32(words) => kernel(&mut words[span]),
        _ => Err(unsuitable()),
    })
}

fn lend(
    tensor: &Tensor,
    kernel: impl FnOnce(&mut CpuStorage, Range<usize>) -> Result<()>,
) -> Result<()> {
    struct Once<Kernel>(Cell<Option<Kernel>>);

    impl<Kernel: FnOnce(&mut CpuStorage, Range<usize>) -> Result<()>> InplaceOp1 for Once<Kernel> {
        fn name(&self) -> &'static str {
            "tuned-cpu-kernel"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            self.0.take().ok_or_else(unsuitable)?(storage, span(layout)?)
        }
    }

    tensor.inplace_op1(&Once(Cell::new(Some(kernel))))
}

/// A new tensor. `kernel` must write every number before reading it.
#[allow(unsafe_code)]
pub(super) fn produce(
    shape: impl Into<Shape>,
    kernel: impl FnOnce(&mut [f32]) -> Result<()>,
) -> Result<Tensor> {
    // SAFETY: the tensor is returned only after the kernel has filled it. Zeroing it first would
    // be one more pass over memory, on one thread.
    let tensor = unsafe { Tensor::empty(shape, DType::F32, &Device::Cpu)? };
    write(&tensor, kernel)?;
    Ok(tensor)
}

pub(super) fn matrix(numbers: &[f32], columns: usize) -> Result<ArrayView2<'_, f32>> {
    ArrayView2::from_shape((numbers.len() / columns, columns), numbers).map_err(Error::wrap)
}

pub(super) fn matrix_mut(numbers: &mut [f32], columns: usize) -> Result<ArrayViewMut2<'_, f32>> {
    ArrayViewMut2::from_shape((numbers.len() / columns, columns), numbers).map_err(Error::wrap)
}
