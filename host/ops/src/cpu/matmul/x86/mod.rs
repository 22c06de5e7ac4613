//! Deals a product out to threads, in rectangles of the result. Each number's terms are summed in
//! the same order whatever the rectangles and the vector width, so neither changes a bit.
#![allow(unsafe_code)]

mod blocks;
mod packing;
mod tile;
mod vectors;
mod window;

use std::arch::x86_64::{__m256, __m512};
use std::cell::RefCell;

use ndarray::{ArrayView2, ArrayViewMut2};
use rayon::prelude::*;

use self::blocks::{BLOCK_NUMBERS, Product, Scratch, depth_step};
use self::window::Window;
use super::{Store, Threads};

/// Rectangles are cut along the tiles of both widths.
const ROW_UNIT: usize = 12;
const COLUMN_UNIT: usize = 32;
/// Packing a number takes about as long as this many multiplications.
const PACKING_COST: usize = 12;
/// Fewer multiplications are not worth waking a thread for.
const LEAST_TASK: usize = 1 << 18;

thread_local! {
    static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(Scratch::new());
}

/// A vector width that this processor has.
#[derive(Clone, Copy)]
pub(super) struct Width(unsafe fn(Product, &mut Scratch));

impl Width {
    /// The widest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[target_feature(enable = "avx512f,avx2,fma")]
        unsafe fn with_avx512(product: Product, scratch: &mut Scratch) {
            // SAFETY: the caller's promises are passed on.
            unsafe { product.compute::<__m512, 12, 6>(scratch) }
        }

        #[target_feature(enable = "avx2,fma")]
        unsafe fn with_avx2(product: Product, scratch: &mut Scratch) {
            // SAFETY: as above.
            unsafe { product.compute::<__m256, 6, 3>(scratch) }
        }

        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        let has_avx512 = has_avx2 && is_x86_feature_detected!("avx512f");
        [has_avx512.then_some(Self(with_avx512)), has_avx2.then_some(Self(with_avx2))]
            .into_iter()
            .flatten()
    }
}

/// Returns false, with nothing done, for layouts that these kernels do not take.
pub(super) fn multiply(
    width: Width,
    out: &mut ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    store: Store,
    threads: Threads,
) -> bool {
    let (Some(out), Some(a), Some(b)) = (Window::writable(out), Window::of(a), Window::of(b))
    else {
        return false;
    };
    let [rows, columns, depth] = [out.rows, out.columns, a.columns];
    assert!([a.rows, b.columns, b.rows] == [rows, columns, depth]);
    let addend = match store {
        Store::Overwrite => None,
        Store::Add => Some(out),
        Store::WithBias(bias) => Some(Window::repeating(&bias[..columns], rows)),
    };
    let threads = match threads {
        Threads::One => 1,
        Threads::All => {
            rayon::current_num_threads().min((rows * columns * depth).div_ceil(LEAST_TASK))
        }
    };
    let [down, across] = grid([rows, columns, depth], threads);
    let columns_of = |task: usize| share(columns, COLUMN_UNIT, task / down, across);
    let task = |task: usize| {
        // A thread mostly takes neighbouring tasks in turn.
        let upcoming = b.part(0..depth_step(depth), columns_of(task + 1));
        let rows = share(rows, ROW_UNIT, task % down, down);
        let columns = columns_of(task);
        let part = |whole: Window| whole.part(rows.clone(), columns.clone());
        let a = a.part(rows.clone(), 0..depth);
        let b = b.part(0..depth, columns.clone());
        let product = Product { out: part(out), a, b, addend: addend.map(part), upcoming };
        // SAFETY: a `Width` exists only if the processor has it. The windows lie within views that
        // outlive this call, their shapes agree, and no two tasks share a number of `out`.
        SCRATCH.with_borrow_mut(|scratch| unsafe { (width.0)(product, scratch) });
    };
    match threads {
        1 => (0..down * across).for_each(task),
        _ => (0..down * across).into_par_iter().with_max_len(1).for_each(task),
    }
    true
}

/// The rectangles down and across that finish soonest, given that a block must fit in the cache.
fn grid([rows, columns, depth]: [usize; 3], threads: usize) -> [usize; 2] {
    let strips = rows.div_ceil(ROW_UNIT);
    let panels = columns.div_ceil(COLUMN_UNIT);
    let least_across = panels.div_ceil(BLOCK_NUMBERS / depth_step(depth) / COLUMN_UNIT);
    let filling =
        |down: usize| [down, ((down * least_across).next_multiple_of(threads) / down).min(panels)];
    let time = |&[down, across]: &[usize; 2]| {
        let rows = strips.div_ceil(down) * ROW_UNIT;
        let columns = panels.div_ceil(across) * COLUMN_UNIT;
        (down * across).div_ceil(threads) * (rows * columns + PACKING_COST * (rows + columns))
    };
    (1..=threads.min(strips)).map(filling).min_by_key(time).unwrap_or([1, least_across])
}

/// One of `count` nearly equal parts of `0..len`, cut at multiples of `unit`.
fn share(len: usize, unit: usize, index: usize, count: usize) -> std::ops::Range<usize> {
    let edge = |index: usize| (len.div_ceil(unit) * index / count * unit).min(len);
    edge(index)..edge(index + 1)
}
