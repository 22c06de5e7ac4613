//! Matrix products. x86 processors with FMA get kernels of our own, and others the `gemm` crate's.

mod factor;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use gemm::Parallelism;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

pub(super) use self::factor::{Factor, PART_ALIGNMENT, Reused};
use super::number::Number;
use super::simd::{dot, prefetch, vectorised};

/// Up to here, packing the other factor would take longer than the product. Beyond it, a row's
/// result does not depend on the other rows.
pub const FEW_ROWS: usize = 3;
const TASK_PRODUCTS: usize = 1 << 15;
const COLUMNS_AHEAD: usize = 12;

#[derive(Clone, Copy)]
pub(super) enum Store<'a, T> {
    Overwrite,
    Add,
    /// Overwrites, with this added to every row.
    WithBias(&'a [T]),
}

impl<T: Number> Store<'_, T> {
    #[inline(always)]
    fn put(self, out: &mut T, column: usize, sum: f32) {
        let addend = match self {
            Self::Overwrite => 0.0,
            Self::Add => out.wide(),
            Self::WithBias(bias) => bias[column].wide(),
        };
        *out = T::rounded(sum + addend);
    }
}

#[derive(Clone, Copy)]
pub(super) enum Threads {
    One,
    All,
}

/// Stores `a · b` in `out`, with its sums in f32. Any of them may be strided or transposed.
pub(super) fn matmul<'b, Out: Number, A: Number, B: Number>(
    mut out: ArrayViewMut2<Out>,
    a: ArrayView2<A>,
    b: impl Into<Factor<'b, B>>,
    store: Store<Out>,
    threads: Threads,
) {
    let factor = b.into();
    let b = factor.view;
    let ((m, k), n) = (a.dim(), b.ncols());
    assert!(b.nrows() == k && out.dim() == (m, n), "the shapes of a product must agree");
    if m <= FEW_ROWS && [a.strides()[1], b.strides()[0]] == [1, 1] {
        return by_dot_products(out, (a, b), store, threads);
    }
    #[cfg(target_arch = "x86_64")]
    if x86::multiply(super::isa::Isa::in_use(), &mut out, (a, b), factor.packed, store, threads) {
        return;
    }
    by_gemm(&mut out, (a, b), store, threads);
}

/// As in generation, where the time goes into reading `b` once.
fn by_dot_products<Out: Number, A: Number, B: Number>(
    mut out: ArrayViewMut2<Out>,
    (a, b): (ArrayView2<A>, ArrayView2<B>),
    store: Store<Out>,
    threads: Threads,
) {
    let rows = Vec::from_iter(a.rows().into_iter().map(|row| row.to_slice().unwrap_or(&[])));
    let fill = |first: usize, mut out: ArrayViewMut2<Out>| {
        vectorised(
            #[inline(always)]
            || {
                for column in 0..out.ncols() {
                    // The processor finds adjacent columns by itself, but not a head's cached keys.
                    let ahead = first + column + COLUMNS_AHEAD;
                    if b.strides()[1] > b.nrows() as isize && ahead < b.ncols() {
                        prefetch(b.column(ahead).to_slice().unwrap_or(&[]));
                    }
                    let own = b.column(first + column).to_slice().unwrap_or(&[]);
                    for (place, row) in rows.iter().enumerate() {
                        store.put(&mut out[[place, column]], first + column, dot(row, own));
                    }
                }
            },
        );
    };
    let Threads::All = threads else { return fill(0, out) };
    let columns = TASK_PRODUCTS.div_ceil(b.nrows());
    let tasks = Vec::from_iter(out.axis_chunks_iter_mut(Axis(1), columns));
    tasks.into_par_iter().enumerate().for_each(|(task, out)| fill(task * columns, out));
}

fn by_gemm<Out: Number, A: Number, B: Number>(
    out: &mut ArrayViewMut2<Out>,
    (a, b): (ArrayView2<A>, ArrayView2<B>),
    store: Store<Out>,
    threads: Threads,
) {
    let mut sums = Array2::zeros(out.dim());
    gemm_in_f32(&mut sums.view_mut(), A::widened(a).view(), B::widened(b).view(), threads);
    for ((row, column), out) in out.indexed_iter_mut() {
        store.put(out, column, sums[[row, column]]);
    }
}

#[allow(unsafe_code)]
fn gemm_in_f32(
    out: &mut ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    threads: Threads,
) {
    let parallelism = match threads {
        Threads::One => Parallelism::None,
        Threads::All => Parallelism::Rayon(0),
    };
    let [out_strides, a_strides, b_strides] =
        [out.strides(), a.strides(), b.strides()].map(|strides| (strides[0], strides[1]));
    // SAFETY: each pointer comes with its view's own shape and strides, and the unique borrow of
    // `out` means that it overlaps neither factor.
    unsafe {
        gemm::gemm(
            a.nrows(),
            b.ncols(),
            a.ncols(),
            out.as_mut_ptr(),
            out_strides.1,
            out_strides.0,
            false,
            a.as_ptr(),
            a_strides.1,
            a_strides.0,
            b.as_ptr(),
            b_strides.1,
            b_strides.0,
            1.0,
            1.0,
            false,
            false,
            false,
            parallelism,
        );
    }
}
