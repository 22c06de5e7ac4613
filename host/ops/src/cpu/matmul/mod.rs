//! Matrix products. x86 processors with FMA get kernels of our own, and others the `gemm` crate's.

#[cfg(target_arch = "x86_64")]
mod x86;

use gemm::Parallelism;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use super::number::Number;
use super::simd::{dot, vectorised};

/// Up to here, packing the other factor would take longer than the product. Beyond it, a row's
/// result does not depend on the other rows.
pub const FEW_ROWS: usize = 3;
const TASK_PRODUCTS: usize = 1 << 15;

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
pub(super) fn matmul<Out: Number, A: Number, B: Number>(
    mut out: ArrayViewMut2<Out>,
    a: ArrayView2<A>,
    b: ArrayView2<B>,
    store: Store<Out>,
    threads: Threads,
) {
    let ((m, k), n) = (a.dim(), b.ncols());
    assert!(b.nrows() == k && out.dim() == (m, n), "the shapes of a product must agree");
    if m <= FEW_ROWS && [a.strides()[1], b.strides()[0]] == [1, 1] {
        return by_dot_products(out, (a, b), store, threads);
    }
    #[cfg(target_arch = "x86_64")]
    if x86::multiply(super::isa::Isa::in_use(), &mut out, (a, b), store, threads) {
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

#[cfg(test)]
mod tests {
    use ndarray::s;
    use recipec_plan::random::Key;

    use super::*;
    use crate::cpu::number::bf16;

    type Route<'a, Out, A, B> =
        &'a dyn Fn(&mut ArrayViewMut2<Out>, (ArrayView2<A>, ArrayView2<B>), Store<Out>);

    /// Whole numbers make every order of summing exact. Each matrix lies within a larger one, whose
    /// border must stay as it is.
    fn is_exact<Out: Number, A: Number, B: Number>(route: Route<Out, A, B>) {
        for case in 0..200 {
            let draw = |name: &str, most: u64| Key::new(case).named(name).bits() % most;
            let side = |name: &str| {
                1 + draw(name, [3, 40, 70, 900][draw(&name.repeat(2), 4) as usize]) as usize
            };
            let (short, long, k) = (side("m").min(130), side("n"), side("k"));
            // Only tall results are dealt out in pieces.
            let (m, n) = if case < 150 { (short, long) } else { (long + 250, short) };
            let matrix = |name: &str, rows: usize, columns: usize, is_turned: bool| {
                let shape =
                    if is_turned { (columns + 2, rows + 2) } else { (rows + 2, columns + 2) };
                let key = Key::new(case).named(name);
                let number = |(row, column)| {
                    (key.with((row * 2000 + column) as u64).bits() % 19) as f32 - 9.0
                };
                let numbers = Array2::from_shape_fn(shape, number);
                if is_turned { numbers.reversed_axes() } else { numbers }
            };
            let inner = |rows: usize, columns: usize| s![1..=rows, 1..=columns];
            let a = matrix("a", m, k, draw("turn a", 2) == 0);
            let b = matrix("b", k, n, draw("turn b", 2) == 0);
            let bias = Vec::from_iter((0..n).map(|x| Out::rounded(x as f32)));
            let store =
                [Store::Overwrite, Store::Add, Store::WithBias(&bias)][draw("store", 3) as usize];
            let mut out = matrix("out", m, n, false).mapv(Out::rounded);
            let mut expected = out.clone();
            let sums = a.slice(inner(m, k)).dot(&b.slice(inner(k, n)));
            for ((row, column), number) in expected.slice_mut(inner(m, n)).indexed_iter_mut() {
                let addend = match store {
                    Store::Overwrite => 0.0,
                    Store::Add => number.wide(),
                    Store::WithBias(bias) => bias[column].wide(),
                };
                *number = Out::rounded(sums[[row, column]] + addend);
            }
            let (a, b) = (a.mapv(A::rounded), b.mapv(B::rounded));
            route(
                &mut out.slice_mut(inner(m, n)),
                (a.slice(inner(m, k)), b.slice(inner(k, n))),
                store,
            );
            assert!(out == expected, "case {case}: {m} × {k} × {n}");
        }
    }

    fn every_route_is_exact<Out: Number, A: Number, B: Number>() {
        is_exact::<Out, A, B>(&|out, (a, b), store| {
            matmul(out.view_mut(), a, b, store, Threads::One)
        });
        is_exact::<Out, A, B>(&|out, factors, store| by_gemm(out, factors, store, Threads::All));
        #[cfg(target_arch = "x86_64")]
        for isa in crate::Isa::ALL.into_iter().skip(1).filter(|&isa| isa <= crate::Isa::in_use()) {
            is_exact::<Out, A, B>(&|out, factors, store| {
                assert!(x86::multiply(isa, out, factors, store, Threads::All))
            });
        }
    }

    #[test]
    fn every_route_multiplies_exactly_and_stays_in_bounds() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
        pool.install(|| {
            every_route_is_exact::<f32, f32, f32>();
            every_route_is_exact::<f32, f32, bf16>();
            every_route_is_exact::<f32, bf16, bf16>();
            every_route_is_exact::<bf16, bf16, bf16>();
        });
    }
}
