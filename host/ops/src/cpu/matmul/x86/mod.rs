//! Products with kernels of our own. This file turns views into the bare pointers that they take.

#![allow(unsafe_code)]

mod blocks;
mod dealing;
mod kernel;
mod packing;
mod product;
mod tile;
mod turned;
mod vectors;
mod window;
mod words;

use std::mem::MaybeUninit;

use ndarray::{ArrayView2, ArrayViewMut2};

use self::kernel::Kernel;
use self::packing::Panels;
use self::product::Product;
use self::window::Window;
use super::{Store, Threads};
use crate::cpu::isa::Isa;
use crate::cpu::number::Number;

#[repr(C, align(64))]
struct Line([f32; 16]);

/// All of a right-hand factor, in panels.
pub(super) struct Packed {
    kernel: Kernel,
    /// Of each panel.
    words: usize,
    lines: Box<[MaybeUninit<Line>]>,
}

impl Packed {
    /// For left-hand factors of the same type.
    pub fn of<T: Number>(isa: Isa, b: ArrayView2<T>) -> Option<Self> {
        let (kernel, b) = (Kernel::best(isa, T::IS_ROUNDED)?, Window::of(b)?);
        let words = b.rows.div_ceil(kernel.terms);
        let bytes = Panels::room(words, b.columns, kernel.width) * size_of::<f32>();
        let mut lines = Box::new_uninit_slice(bytes.div_ceil(size_of::<Line>()));
        // SAFETY: the view is alive, and the lines have room for it.
        unsafe { (kernel.pack)(b, lines.as_mut_ptr().cast()) };
        Some(Self { kernel, words, lines })
    }

    /// The part that starts at this corner, if `kernel` can read it there. Half of a word at its end
    /// would bring in a number from outside.
    fn part(&self, kernel: Kernel, [row, column]: [usize; 2], rows: usize) -> Option<Panels> {
        let Kernel { terms, width, .. } = self.kernel;
        let fits = [terms, width] == [kernel.terms, kernel.width]
            && column.is_multiple_of(width)
            && (row | rows).is_multiple_of(terms);
        let whole = Panels::at(self.lines.as_ptr().cast(), self.words, width);
        fits.then(|| whole.from(row / terms, column, width))
    }
}

/// Returns false, with nothing done, for what these kernels do not take. `packed` must be of a matrix
/// that has all of `b`, from that corner on.
pub(super) fn multiply<Out: Number, A: Number, B: Number>(
    isa: Isa,
    out: &mut ArrayViewMut2<Out>,
    (a, b): (ArrayView2<A>, ArrayView2<B>),
    packed: Option<(&Packed, [usize; 2])>,
    store: Store<Out>,
    threads: Threads,
) -> bool {
    let kernel = Kernel::best(isa, A::IS_ROUNDED && B::IS_ROUNDED);
    let (Some(kernel), Some(out), Some(a), Some(b)) =
        (kernel, Window::writable(out), Window::of(a), Window::of(b))
    else {
        return false;
    };
    assert!([a.rows, b.columns, b.rows] == [out.rows, out.columns, a.columns]);
    let addend = match store {
        Store::Overwrite => None,
        Store::Add => Some(out),
        Store::WithBias(bias) => {
            Some(Window::over(bias[..out.columns].as_ptr(), [out.rows, out.columns], 0))
        }
    };
    let packed = packed.and_then(|(whole, corner)| whole.part(kernel, corner, b.rows));
    // SAFETY: the windows lie within views that outlive this call, and their shapes agree. A factor
    // lies within what was packed for it.
    unsafe { Product { kernel, out, a, b, packed, addend }.compute(threads) };
    true
}
