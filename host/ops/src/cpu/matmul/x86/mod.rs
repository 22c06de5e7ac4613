//! Deals a product out to threads, in rectangles of the result. Each number's terms are summed in
//! the same order whatever the rectangles and the vector width, so neither changes a bit.

#![allow(unsafe_code)]

mod blocks;
mod dealing;
mod packing;
mod tile;
mod vectors;
mod window;
mod words;

use std::arch::x86_64::{__cpuid, __m256, __m512};
use std::cell::RefCell;
use std::ops::Range;
use std::sync::LazyLock;

use ndarray::{ArrayView2, ArrayViewMut2};

use self::blocks::{LARGEST_BLOCK, MOST_WORDS, Packed, Product, depth_step};
use self::window::Window;
use self::words::{Pairs, Singles};
use super::{Store, Threads};
use crate::cpu::isa::Isa;
use crate::cpu::number::Number;

/// Rectangles are cut along the tiles of both widths.
const ROW_UNIT: usize = 12;
const COLUMN_UNIT: usize = 32;
/// Packing a number takes about as long as this many multiplications.
const PACKING_COST: usize = 12;
/// Fewer multiplications are not worth waking a thread for.
const LEAST_TASK: usize = 1 << 18;

/// Each piece of a task packs its blocks again, which so many rows are worth.
const LEAST_PIECE: usize = 10 * PACKING_COST;

/// A block takes a little under half of the second-level cache, and the next one most of the rest.
static BLOCK_WORDS: LazyLock<usize> = LazyLock::new(|| {
    let kibibytes = (__cpuid(0x8000_0006).ecx >> 16) as usize;
    (kibibytes * 108).clamp(MOST_WORDS * 3 * COLUMN_UNIT, LARGEST_BLOCK)
});

thread_local! {
    static SCRATCH: RefCell<(Box<Packed>, Vec<f32>)> = RefCell::new((Packed::new(), Vec::new()));
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
unsafe fn in_pairs(product: Product, packed: &mut Packed) {
    // SAFETY: the caller's promises are passed on.
    unsafe { product.compute::<Pairs, 12, 6>(packed) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
unsafe fn with_avx512(product: Product, packed: &mut Packed) {
    // SAFETY: as above.
    unsafe { product.compute::<Singles<__m512>, 12, 6>(packed) }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn with_avx2(product: Product, packed: &mut Packed) {
    // SAFETY: as above.
    unsafe { product.compute::<Singles<__m256>, 6, 4>(packed) }
}

/// Returns false, with nothing done, for what these kernels do not take.
pub(super) fn multiply<Out: Number, A: Number, B: Number>(
    isa: Isa,
    out: &mut ArrayViewMut2<Out>,
    (a, b): (ArrayView2<A>, ArrayView2<B>),
    store: Store<Out>,
    threads: Threads,
) -> bool {
    let (Some(out), Some(a), Some(b)) = (Window::writable(out), Window::of(a), Window::of(b))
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
    deal(isa, Product { out, partial: out, a, b, addend, upcoming: b }, threads)
}

fn deal(isa: Isa, whole: Product, threads: Threads) -> bool {
    let Product { out, a, b, addend, .. } = whole;
    let (kernel, terms): (unsafe fn(Product, &mut Packed), _) = match isa.min(Isa::in_use()) {
        Isa::Avx512Bf16 if a.is_bf16() && b.is_bf16() => (in_pairs, 2),
        Isa::Avx512Bf16 | Isa::Avx512 => (with_avx512, 1),
        Isa::Avx2 => (with_avx2, 1),
        Isa::Baseline => return false,
    };
    let [rows, columns, depth] = [out.rows, out.columns, a.columns];
    let threads = match threads {
        Threads::One => 1,
        Threads::All => {
            rayon::current_num_threads().min((rows * columns * depth).div_ceil(LEAST_TASK))
        }
    };
    let step = depth_step(depth, terms);
    let [down, across] = grid([rows, columns], step / terms, threads);
    let columns_of = |task: usize| share(columns, COLUMN_UNIT, task % across, across);
    let whole_task = |task: usize| (task, share(rows, ROW_UNIT, task / across, down));
    let run = |(task, rows): &(usize, Range<usize>)| {
        // A thread mostly takes neighbouring tasks in turn.
        let (columns, upcoming) = (columns_of(*task), b.part(0..step, columns_of(task + 1)));
        let part = |whole: Window| whole.part(rows.clone(), columns.clone());
        let (a, b) = (a.part(rows.clone(), 0..depth), b.part(0..depth, columns.clone()));
        SCRATCH.with_borrow_mut(|(packed, sums)| {
            let mut partial = part(out);
            if out.is_bf16() && depth > step {
                sums.resize(sums.len().max(rows.len() * columns.len()), 0.0);
                partial =
                    Window::over(sums.as_mut_ptr(), [rows.len(), columns.len()], columns.len());
            }
            let product =
                Product { out: part(out), partial, a, b, addend: addend.map(part), upcoming };
            // SAFETY: the processor has all up to `Isa::in_use`. The windows lie within views that
            // outlive this call, their shapes agree, and no two tasks share a number of `out`.
            unsafe { kernel(product, packed) }
        });
    };
    let tasks = down * across;
    if threads.min(tasks) == 1 {
        (0..tasks).for_each(|task| run(&whole_task(task)));
        return true;
    }
    let queue = |thread: usize| {
        let mut queue = Vec::from_iter(share(tasks, 1, thread, threads).map(whole_task));
        // Cores differ in speed, so the last task comes in ever smaller pieces that others can take.
        while let Some((task, rows)) = queue.pop_if(|(_, rows)| rows.len() >= 2 * LEAST_PIECE) {
            let middle = rows.start + (rows.len() / 2).next_multiple_of(ROW_UNIT);
            queue.extend([(task, rows.start..middle), (task, middle..rows.end)]);
        }
        queue
    };
    dealing::for_each_task(&Vec::from_iter((0..threads).map(queue)), run);
    true
}

/// The rectangles down and across that finish soonest, given that a block must fit in the cache.
fn grid([rows, columns]: [usize; 2], words: usize, threads: usize) -> [usize; 2] {
    let strips = rows.div_ceil(ROW_UNIT);
    let panels = columns.div_ceil(COLUMN_UNIT);
    let least_across = panels.div_ceil(*BLOCK_WORDS / words / COLUMN_UNIT);
    let filling =
        |down: usize| [down, ((down * least_across).next_multiple_of(threads) / down).min(panels)];
    let time = |&[down, across]: &[usize; 2]| {
        let cost = |rows: usize, columns: usize| rows * columns + PACKING_COST * (rows + columns);
        let largest = cost(strips.div_ceil(down) * ROW_UNIT, panels.div_ceil(across) * COLUMN_UNIT);
        let all = rows * columns + PACKING_COST * (rows * across + columns * down);
        largest.max(all / threads)
    };
    (1..=threads.min(strips)).map(filling).min_by_key(time).unwrap_or([1, least_across])
}

/// One of `count` nearly equal parts of `0..len`, cut at multiples of `unit`.
fn share(len: usize, unit: usize, index: usize, count: usize) -> Range<usize> {
    let edge = |index: usize| (len.div_ceil(unit) * index / count * unit).min(len);
    edge(index)..edge(index + 1)
}
