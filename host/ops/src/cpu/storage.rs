//! Borrows tensors' storage as slices, so that kernels can be plain functions.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, Device, Error, InplaceOp1, Layout, Result, Shape, Storage, Tensor};
use ndarray::{ArrayView2, ArrayViewMut2};

use super::number::Number;
use super::zeros::zeros;

fn unsuitable() -> Error {
    Error::msg("a tuned CPU kernel needs contiguous tensors of its type on the CPU")
}

fn span(layout: &Layout) -> Result<Range<usize>> {
    layout.contiguous_offsets().map(|(start, end)| start..end).ok_or_else(unsuitable)
}

/// A tensor's numbers, which nothing can write to while this lives.
pub(super) struct Borrowed<T, Guard> {
    guard: Guard,
    span: Range<usize>,
    number: PhantomData<T>,
}

fn numbers_in<T: Number>(storage: &Storage) -> Result<&[T]> {
    if let Storage::Cpu(storage) = storage {
        T::cpu_storage_as_slice(storage)
    } else {
        Err(unsuitable())
    }
}

impl<T: Number, Guard: Deref<Target = Storage>> Deref for Borrowed<T, Guard> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &numbers_in(&self.guard).expect("`read` checked the storage")[self.span.clone()]
    }
}

pub(super) fn read<T: Number>(
    tensor: &Tensor,
) -> Result<Borrowed<T, impl Deref<Target = Storage>>> {
    let (guard, layout) = tensor.storage_and_layout();
    numbers_in::<T>(&guard)?;
    Ok(Borrowed { span: span(layout)?, guard, number: PhantomData })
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
pub(super) fn write<T: Number>(
    tensor: &Tensor,
    kernel: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<()> {
    lend(tensor, |storage, span| kernel(&mut T::all_in(storage).ok_or_else(unsuitable)?[span]))
}

/// For a kernel that cannot fail.
pub(super) fn update<T: Number>(x: &Tensor, kernel: impl FnOnce(&mut [T])) -> Result<()> {
    write(x, |numbers| {
        kernel(numbers);
        Ok(())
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

/// Frees the storage of an f32 tensor that fills it. No view of it may be used until `restore`.
pub fn release(tensor: &Tensor) -> Result<()> {
    lend(tensor, |storage, _| {
        *storage = CpuStorage::F32(Vec::new());
        Ok(())
    })
}

/// Gives zeros to a tensor that was released, and leaves any other as it is.
pub fn restore(tensor: &Tensor) -> Result<()> {
    lend(tensor, |storage, span| {
        if matches!(storage, CpuStorage::F32(numbers) if numbers.is_empty()) {
            *storage = CpuStorage::F32(zeros(span.end));
        }
        Ok(())
    })
}

/// A new tensor. `kernel` must write every number before reading it.
#[allow(unsafe_code)]
pub(super) fn produce<T: Number>(
    shape: impl Into<Shape>,
    kernel: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<Tensor> {
    // SAFETY: the tensor is returned only after the kernel has filled it. Zeroing it first would
    // be one more pass over memory, on one thread.
    let tensor = unsafe { Tensor::empty(shape, T::DTYPE, &Device::Cpu)? };
    write(&tensor, kernel)?;
    Ok(tensor)
}

/// As `produce`, for three at once.
pub(super) fn produce_all<T: Number>(
    shapes: [&Shape; 3],
    kernel: impl FnOnce([&mut [T]; 3]) -> Result<()>,
) -> Result<[Tensor; 3]> {
    let (mut second, mut third) = (None, None);
    let first = produce(shapes[0], |a| {
        second = Some(produce(shapes[1], |b| {
            third = Some(produce(shapes[2], |c| kernel([a, b, c]))?);
            Ok(())
        })?);
        Ok(())
    })?;
    Ok([Some(first), second, third].map(|tensor| tensor.expect("the kernel has run")))
}

/// `kernel` must write each number before reading it.
pub(super) fn with_scratch<R>(
    len: usize,
    kernel: impl FnOnce(&mut [f32]) -> Result<R>,
) -> Result<R> {
    let mut result = None;
    produce(len, |scratch| kernel(scratch).map(|own| result = Some(own)))?;
    Ok(result.expect("the kernel has run"))
}

/// A new tensor shaped like `x`, from a kernel that cannot fail.
pub(super) fn like<T: Number>(x: &Tensor, kernel: impl FnOnce(&mut [T])) -> Result<Tensor> {
    produce(x.shape(), |out| {
        kernel(out);
        Ok(())
    })
}

pub(super) fn matrix<T>(numbers: &[T], columns: usize) -> Result<ArrayView2<'_, T>> {
    ArrayView2::from_shape((numbers.len() / columns, columns), numbers).map_err(Error::wrap)
}

pub(super) fn matrix_mut<T>(numbers: &mut [T], columns: usize) -> Result<ArrayViewMut2<'_, T>> {
    ArrayViewMut2::from_shape((numbers.len() / columns, columns), numbers).map_err(Error::wrap)
}
