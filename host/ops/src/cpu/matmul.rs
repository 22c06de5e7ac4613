//! Matrix products, by the `gemm` crate, which picks its AVX-512, AVX2 or NEON kernels at run time.

use gemm::Parallelism;
use ndarray::{ArrayView2, ArrayViewMut2};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Store {
    Overwrite,
    Add,
}

#[derive(Clone, Copy)]
pub(super) enum Threads {
    One,
    All,
}

/// Stores `a · b` in `out`. Any of them may be strided or transposed.
#[allow(unsafe_code)]
pub(super) fn matmul(
    mut out: ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    store: Store,
    threads: Threads,
) {
    let ((m, k), n) = (a.dim(), b.ncols());
    assert!(b.nrows() == k && out.dim() == (m, n), "the shapes of a product must agree");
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
            m,
            n,
            k,
            out.as_mut_ptr(),
            out_strides.1,
            out_strides.0,
            store == Store::Add,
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
