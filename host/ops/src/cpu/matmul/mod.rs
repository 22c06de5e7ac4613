//! Matrix products. x86 processors with FMA get kernels of our own, and others the `gemm` crate's.

#[cfg(target_arch = "x86_64")]
mod x86;

use gemm::Parallelism;
use ndarray::{ArrayView1, ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use super::simd::{sum_of, vectorised};

/// Up to here, packing the other factor would take longer than the product.
const FEW_ROWS: usize = 2;
const TASK_PRODUCTS: usize = 1 << 15;

#[derive(Clone, Copy)]
pub(super) enum Store<'a> {
    Overwrite,
    Add,
    /// Overwrites, with this added to every row.
    WithBias(&'a [f32]),
}

#[derive(Clone, Copy)]
pub(super) enum Threads {
    One,
    All,
}

/// Stores `a · b` in `out`. Any of them may be strided or transposed.
pub(super) fn matmul(
    mut out: ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    store: Store,
    threads: Threads,
) {
    let ((m, k), n) = (a.dim(), b.ncols());
    assert!(b.nrows() == k && out.dim() == (m, n), "the shapes of a product must agree");
    if m <= FEW_ROWS && [a.strides()[1], b.strides()[0]] == [1, 1] {
        return by_dot_products(out, a, b, store, threads);
    }
    #[cfg(target_arch = "x86_64")]
    if x86::Width::available().any(|width| x86::multiply(width, &mut out, a, b, store, threads)) {
        return;
    }
    by_gemm(&mut out, a, b, store, threads);
}

/// As in generation, where the time goes into reading `b` once.
fn by_dot_products(
    mut out: ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    store: Store,
    threads: Threads,
) {
    let columns = match threads {
        Threads::One => b.ncols(),
        Threads::All => TASK_PRODUCTS.div_ceil(b.nrows()),
    };
    let tasks = Vec::from_iter(out.axis_chunks_iter_mut(Axis(1), columns));
    tasks.into_par_iter().enumerate().for_each(|(task, mut out)| {
        vectorised(
            #[inline(always)]
            || {
                for (column, out) in (task * columns..).zip(out.columns_mut()) {
                    for (out, row) in out.into_iter().zip(a.rows()) {
                        let factors = [row, b.column(column)].map(|x| x.to_slice().unwrap_or(&[]));
                        *out = sum_of(factors, |[a, b]| a * b)
                            + match store {
                                Store::Overwrite => 0.0,
                                Store::Add => *out,
                                Store::WithBias(bias) => bias[column],
                            };
                    }
                }
            },
        );
    });
}

#[allow(unsafe_code)]
fn by_gemm(
    out: &mut ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    store: Store,
    threads: Threads,
) {
    if let Store::WithBias(bias) = store {
        out.assign(&ArrayView1::from(bias));
    }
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
            !matches!(store, Store::Overwrite),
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

#[cfg(test)]
mod tests {
    use ndarray::{Array2, s};
    use recipec_plan::random::Key;

    use super::*;

    type Product<'a> = &'a dyn Fn(&mut ArrayViewMut2<f32>, ArrayView2<f32>, ArrayView2<f32>, Store);

    /// Whole numbers make every order of summing exact. Each matrix lies within a larger one, whose
    /// border must stay as it is.
    fn is_exact(product: Product) {
        for case in 0..300 {
            let draw = |name: &str, most: u64| Key::new(case).named(name).bits() % most;
            let side = |name: &str| {
                1 + draw(name, [3, 40, 70, 900][draw(&name.repeat(2), 4) as usize]) as usize
            };
            let m = side("m").min(130);
            let n = side("n");
            let k = side("k");
            let matrix = |name: &str, rows: usize, columns: usize, is_turned: bool| {
                let shape =
                    if is_turned { (columns + 2, rows + 2) } else { (rows + 2, columns + 2) };
                let number = |(row, column)| {
                    (Key::new(case).named(name).with((row * 1000 + column) as u64).bits() % 9)
                        as f32
                        - 4.0
                };
                let numbers = Array2::from_shape_fn(shape, number);
                if is_turned { numbers.reversed_axes() } else { numbers }
            };
            let inner = |rows: usize, columns: usize| s![1..=rows, 1..=columns];
            let a = matrix("a", m, k, draw("turn a", 2) == 0);
            let b = matrix("b", k, n, draw("turn b", 2) == 0);
            let a = a.slice(inner(m, k));
            let b = b.slice(inner(k, n));
            let bias = Vec::from_iter((0..n).map(|x| x as f32));
            let store =
                [Store::Overwrite, Store::Add, Store::WithBias(&bias)][draw("store", 3) as usize];
            let mut out = matrix("out", m, n, false);
            let mut expected = out.clone();
            for ((row, column), number) in expected.slice_mut(inner(m, n)).indexed_iter_mut() {
                *number = a.row(row).dot(&b.column(column))
                    + match store {
                        Store::Overwrite => 0.0,
                        Store::Add => *number,
                        Store::WithBias(bias) => bias[column],
                    };
            }
            product(&mut out.slice_mut(inner(m, n)), a, b, store);
            assert!(out == expected, "case {case}: {m} × {k} × {n}");
        }
    }

    #[test]
    fn every_route_multiplies_exactly_and_stays_in_bounds() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
        pool.install(|| {
            is_exact(&|out, a, b, store| matmul(out.view_mut(), a, b, store, Threads::One));
            is_exact(&|out, a, b, store| by_gemm(out, a, b, store, Threads::All));
            #[cfg(target_arch = "x86_64")]
            for width in x86::Width::available() {
                is_exact(&|out, a, b, store| {
                    assert!(x86::multiply(width, out, a, b, store, Threads::All))
                });
            }
        });
    }
}
