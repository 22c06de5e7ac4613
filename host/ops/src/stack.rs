//! Tensors of one shape that lie evenly spaced in one buffer, so that one launch can take them all.

use candle_core::Tensor;

/// Tensor cores read so many numbers at once.
pub(crate) const ALIGNMENT: usize = 8;

#[derive(Clone, Debug)]
pub struct Stack {
    pub first: Tensor,
    /// In numbers.
    pub stride: usize,
    pub count: usize,
}

impl Stack {
    /// `None` unless they lie so, in this order, and aligned.
    pub fn of(tensors: &[&Tensor]) -> Option<Self> {
        Self::unaligned(tensors).filter(|Self { first, stride, .. }| {
            let places = [first.layout().start_offset(), *stride];
            places.iter().chain(first.dims()).all(|size| size.is_multiple_of(ALIGNMENT))
        })
    }

    /// For kernels that read single numbers.
    pub fn unaligned(tensors: &[&Tensor]) -> Option<Self> {
        let first = *tensors.first()?;
        let start = |tensor: &Tensor| tensor.layout().start_offset();
        let buffer = |tensor: &Tensor| &raw const *tensor.storage_and_layout().0;
        let stride =
            tensors.get(1).map_or(Some(0), |second| start(second).checked_sub(start(first)))?;
        let is_in_place = |(number, tensor): (usize, &&Tensor)| {
            (buffer(tensor), tensor.dims(), start(tensor))
                == (buffer(first), first.dims(), start(first) + number * stride)
        };
        tensors.iter().enumerate().all(is_in_place).then(|| Self {
            first: first.clone(),
            stride,
            count: tensors.len(),
        })
    }
}
