use ndarray::{ShapeBuilder, s};
use recipec_plan::random::Key;

use super::*;
use crate::cpu::number::bf16;

type Route<'a, Out, A, B> =
    &'a dyn Fn(&mut ArrayViewMut2<Out>, (ArrayView2<A>, ArrayView2<B>), Store<Out>);

/// `[m, k, n]`, and whether `a` is turned. The turned ones pack bands as they go, with words and
/// columns left over. The other goes step by step where the second-level cache is small.
const CHOSEN: [([usize; 3], bool); 5] = [
    ([200, 523, 200], true),
    ([150, 67, 85], true),
    ([96, 384, 400], true),
    ([96, 100, 90], true),
    ([700, 1550, 270], false),
];
const DRAWN: u64 = 200;

/// Whole numbers make every order of summing exact. Each matrix lies within a larger one, whose
/// border must stay as it is.
fn is_exact<Out: Number, A: Number, B: Number>(route: Route<Out, A, B>) {
    for case in 0..DRAWN + 3 * CHOSEN.len() as u64 {
        let draw = |name: &str, most: u64| Key::new(case).named(name).bits() % most;
        let side = |name: &str| {
            1 + draw(name, [3, 40, 70, 900][draw(&name.repeat(2), 4) as usize]) as usize
        };
        let (short, long, k) = (side("m").min(130), side("n"), side("k"));
        // Only tall results are shared in pieces.
        let (m, n) = if case < 150 { (short, long) } else { (long + 250, short) };
        let ([m, k, n], turns_a, store) = match case.checked_sub(DRAWN) {
            Some(place) => (CHOSEN[place as usize / 3].0, CHOSEN[place as usize / 3].1, place % 3),
            None => ([m, k, n], draw("turn a", 2) == 0, draw("store", 3)),
        };
        let matrix = |name: &str, rows: usize, columns: usize, is_turned: bool| {
            let shape = if is_turned { (columns + 2, rows + 2) } else { (rows + 2, columns + 2) };
            let key = Key::new(case).named(name);
            let number =
                |(row, column)| (key.with((row * 2000 + column) as u64).bits() % 19) as f32 - 9.0;
            let numbers = Array2::from_shape_fn(shape, number);
            if is_turned { numbers.reversed_axes() } else { numbers }
        };
        let inner = |rows: usize, columns: usize| s![1..=rows, 1..=columns];
        let a = matrix("a", m, k, turns_a);
        let b = matrix("b", k, n, draw("turn b", 2) == 0);
        let bias = Vec::from_iter((0..n).map(|x| Out::rounded(x as f32)));
        let store = [Store::Overwrite, Store::Add, Store::WithBias(&bias)][store as usize];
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
        route(&mut out.slice_mut(inner(m, n)), (a.slice(inner(m, k)), b.slice(inner(k, n))), store);
        assert!(out == expected, "case {case}: {m} × {k} × {n}");
    }
}

fn every_route_is_exact<Out: Number, A: Number, B: Number>() {
    is_exact::<Out, A, B>(&|out, (a, b), store| matmul(out.view_mut(), a, b, store, Threads::One));
    is_exact::<Out, A, B>(&|out, factors, store| by_gemm(out, factors, store, Threads::All));
    #[cfg(target_arch = "x86_64")]
    for isa in crate::Isa::ALL.into_iter().skip(1).filter(|&isa| isa <= crate::Isa::in_use()) {
        is_exact::<Out, A, B>(&|out, (a, b), store| {
            assert!(x86::multiply(isa, out, (a, b), None, store, Threads::All))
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

fn numbers<T: Number>(name: &str, dims: (usize, usize)) -> Array2<T> {
    let key = Key::new(0).named(name);
    let bits = |(row, column)| key.with((row * dims.1 + column) as u64).bits();
    Array2::from_shape_fn(dims, |place| T::rounded((bits(place) % 2001) as f32 / 999.0 - 1.0))
}

fn product<'b, T: Number>(a: ArrayView2<T>, b: impl Into<Factor<'b, T>>) -> Array2<T> {
    let b = b.into();
    let mut out = Array2::from_elem((a.nrows(), b.view.ncols()), T::rounded(f32::NAN));
    matmul(out.view_mut(), a, b, Store::Overwrite, Threads::All);
    out
}

/// All around the part is NaN, which would show even where it is multiplied by zero.
fn packed_parts_give_the_same_bits<T: Number>() {
    for (rows, columns) in [(0..64, 0..48), (32..1700, 64..200), (2..35, 32..33), (1..9, 5..70)] {
        let a = numbers::<T>("a", (50, rows.len()));
        let b = numbers::<T>("b", (rows.len(), columns.len()));
        for is_turned in [false, true] {
            let mut whole = Array2::from_elem((1701, 203).set_f(is_turned), T::rounded(f32::NAN));
            whole.slice_mut(s![rows.clone(), columns.clone()]).assign(&b);
            let reused = Reused::new(whole.view(), 2);
            let part = reused.part(rows.clone(), columns.clone());
            let plain = product(a.view(), part.view);
            assert!(product(a.view(), part) == plain, "{rows:?} {columns:?}");
        }
    }
}

#[test]
fn packing_a_factor_once_changes_no_bit() {
    packed_parts_give_the_same_bits::<f32>();
    packed_parts_give_the_same_bits::<bf16>();
}

/// The shapes have several steps, and tasks that threads must share. One stride is a whole page.
fn shared_tasks_give_the_same_bits<T: Number>() {
    for [m, k, n] in
        [[500, 1700, 60], [1024, 900, 130], [16, 1100, 600], [700, 300, 16], [700, 1550, 330]]
    {
        let (a, b) = (numbers::<T>("a", (m, k)), numbers::<T>("b", (k, n)));
        let turned = a.t().as_standard_layout().into_owned();
        let exact = a.mapv(T::wide).dot(&b.mapv(T::wide));
        for a in [a.view(), turned.t()] {
            let with = |threads| {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                pool.install(|| product(a, b.view()))
            };
            let alone = with(1);
            let rounding = if T::IS_ROUNDED { 1.0 / 256.0 } else { 0.0 };
            let is_near = |(own, exact): (&T, &f32)| {
                (own.wide() - exact).abs() <= 1e-3 + rounding * exact.abs()
            };
            assert!(alone.iter().zip(&exact).all(is_near), "{m} × {k} × {n}");
            assert!([2, 3, 7].map(with).iter().all(|shared| *shared == alone), "{m} × {k} × {n}");
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    shared_tasks_give_the_same_bits::<f32>();
    shared_tasks_give_the_same_bits::<bf16>();
}
