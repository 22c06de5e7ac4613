//! The right-hand factor of a product, which can be packed once for many.

use std::ops::Range;

use ndarray::{ArrayView2, s};

#[cfg(target_arch = "x86_64")]
use super::x86::Packed;
use crate::cpu::isa::Isa;
use crate::cpu::number::Number;

/// A part of a packed matrix may be packed again, unless its first column is a multiple of this.
pub const PART_ALIGNMENT: usize = 32;

#[cfg(not(target_arch = "x86_64"))]
pub(super) enum Packed {}

#[cfg(not(target_arch = "x86_64"))]
impl Packed {
    fn of<T>(_: Isa, _: ArrayView2<T>) -> Option<Self> {
        None
    }
}

#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct Factor<'a, T> {
    pub(super) view: ArrayView2<'a, T>,
    /// A matrix that has the view, and the corner where that starts.
    pub(super) packed: Option<(&'a Packed, [usize; 2])>,
}

impl<'a, T> From<ArrayView2<'a, T>> for Factor<'a, T> {
    fn from(view: ArrayView2<'a, T>) -> Self {
        Self { view, packed: None }
    }
}

/// A matrix whose parts are factors. Packing it changes no result.
pub struct Reused<'a, T> {
    view: ArrayView2<'a, T>,
    packed: Option<Packed>,
}

impl<'a, T: Number> Reused<'a, T> {
    pub fn new(view: ArrayView2<'a, T>, products: usize) -> Self {
        Self { view, packed: (products > 1).then(|| Packed::of(Isa::in_use(), view)).flatten() }
    }

    pub fn rows(&self, rows: &Range<usize>) -> Factor<'_, T> {
        self.part(rows.clone(), 0..self.view.ncols())
    }

    pub fn columns(&self, columns: &Range<usize>) -> Factor<'_, T> {
        self.part(0..self.view.nrows(), columns.clone())
    }

    pub(super) fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Factor<'_, T> {
        let packed = self.packed.as_ref().map(|whole| (whole, [rows.start, columns.start]));
        Factor { view: self.view.slice(s![rows, columns]), packed }
    }
}
