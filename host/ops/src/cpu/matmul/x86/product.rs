//! Cuts a product into tasks, which are rectangles of the result. Each number's terms are summed in
//! the same order whatever the rectangles and the vector width, so neither changes a bit.

use std::arch::x86_64::__cpuid;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::blocks::{Ahead, BAND_ROOM, BAND_ROWS, MOST_WORDS, Pass, STRIP_ROWS, depth_step};
use super::dealing::{Progress, share, work_through};
use super::kernel::Kernel;
use super::packing::Panels;
use super::window::Window;
use crate::cpu::matmul::Threads;

/// Rectangles are cut along the tiles of all widths.
const ROW_UNIT: usize = STRIP_ROWS;
const COLUMN_UNIT: usize = 64;
/// Packing a number takes about as long as this many multiplications.
const PACKING_COST: usize = 12;
/// Fewer multiplications are not worth waking a thread for.
const LEAST_TASK: usize = 1 << 18;
/// Nor are fewer worth sharing a task for.
const LEAST_PIECE: usize = 1 << 21;
/// So many numbers of `a` stay in a last-level cache that is shared with others.
const CACHED_NUMBERS: usize = 1 << 20;
const LARGEST_BLOCK: usize = MOST_WORDS * 296;

/// A block takes a little under half of the second-level cache, and the next one most of the rest.
fn block_words() -> usize {
    static KIBIBYTES: LazyLock<usize> = LazyLock::new(|| (__cpuid(0x8000_0006).ecx >> 16) as usize);
    (*KIBIBYTES * 109).clamp(Panels::stride_for(MOST_WORDS, COLUMN_UNIT), LARGEST_BLOCK)
}

#[repr(C, align(64))]
struct Scratch {
    block: [f32; LARGEST_BLOCK],
    band: [f32; BAND_ROOM],
}

thread_local! {
    // SAFETY: zero bits are a number.
    static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(unsafe { Box::new_zeroed().assume_init() });
}

/// `out = a · b + addend`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub kernel: Kernel,
    pub out: Window,
    pub a: Window,
    pub b: Window,
    /// All of `b`, if it is packed already.
    pub packed: Option<Panels>,
    pub addend: Option<Window>,
}

/// In f32 between the steps of a result in bf16. They last while any thread is at their task.
#[derive(Default)]
struct SharedSums(Mutex<Weak<Vec<f32>>>);

impl SharedSums {
    fn hold(&self, len: usize) -> Arc<Vec<f32>> {
        let mut shared = self.0.lock().expect("nothing panics while it is locked");
        let sums = shared.upgrade().unwrap_or_else(|| Arc::new(Vec::with_capacity(len)));
        *shared = Arc::downgrade(&sums);
        sums
    }
}

impl Product {
    /// # Safety
    /// The windows and panels must be valid and agree in shape, and nothing else may use `out`.
    pub unsafe fn compute(self, threads: Threads) {
        let [rows, columns, depth] = [self.out.rows, self.out.columns, self.a.columns];
        let step = depth_step(self.a, columns, self.kernel.terms);
        let is_large = rows * depth > CACHED_NUMBERS;
        let by_step = is_large && self.rereads(step) && !self.out.is_bf16();
        let slab = if by_step { step } else { depth };
        for first in (0..depth).step_by(slab) {
            let terms = first..first + slab;
            let (a, b) = (self.a.part(0..rows, terms.clone()), self.b.rows(terms));
            let packed = self
                .packed
                .map(|panels| panels.from(first / self.kernel.terms, 0, self.kernel.width));
            let addend = if first == 0 { self.addend } else { Some(self.out) };
            // SAFETY: the caller's promises are passed on.
            unsafe { Self { a, b, packed, addend, ..self }.share_out(step, threads) };
        }
    }

    /// The groups of `COLUMN_UNIT` in a block.
    fn block_panels(self, step: usize) -> usize {
        block_words() / Panels::stride_for(step / self.kernel.terms, COLUMN_UNIT)
    }

    /// Whether blocks are so narrow that `a` is read very often, and a step of it can stay cached.
    /// It then pays to take all blocks through one step before the next.
    fn rereads(self, step: usize) -> bool {
        !self.a.is_turned
            && self.block_panels(step) == 1
            && self.out.columns > 4 * COLUMN_UNIT
            && self.a.rows * step <= CACHED_NUMBERS
    }

    /// # Safety
    /// As for `compute`.
    unsafe fn share_out(self, step: usize, threads: Threads) {
        let [rows, columns, depth] = [self.out.rows, self.out.columns, self.a.columns];
        let threads = match threads {
            Threads::One => 1,
            Threads::All => {
                rayon::current_num_threads().min((rows * columns * depth).div_ceil(LEAST_TASK))
            }
        };
        let [down, across] = grid([rows, columns], self.block_panels(step), threads);
        let stays_cached = self.rereads(step) && rows * depth <= CACHED_NUMBERS;
        let rows_of = |task: usize| share(rows, ROW_UNIT, task / across, down);
        let columns_of = |task: usize| share(columns, COLUMN_UNIT, task % across, across);
        let unit = if self.a.is_turned { BAND_ROWS } else { ROW_UNIT };
        let piece_rows = match threads {
            1 => rows,
            _ => LEAST_PIECE.div_ceil(step * columns.div_ceil(across)).next_multiple_of(unit),
        };
        let progress =
            |task| Progress::new(depth.div_ceil(step), rows_of(task).len().div_ceil(piece_rows));
        let tasks = Vec::from_iter((0..down * across).map(progress));
        let is_rounded = self.out.is_bf16() && depth > step;
        let sums =
            Vec::from_iter(tasks.iter().filter(|_| is_rounded).map(|_| SharedSums::default()));
        work_through(&tasks, threads, |turn, task| {
            let part = self.part(rows_of(task), columns_of(task));
            let dims = [part.out.rows, part.out.columns];
            let sums = sums.get(task).map(|sums| sums.hold(dims[0] * dims[1]));
            let partial =
                sums.as_ref().map_or(part.out, |sums| Window::over(sums.as_ptr(), dims, dims[1]));
            // A thread mostly takes neighbouring tasks in turn.
            let upcoming = self.b.part(0..step, columns_of(task + 1));
            let is_cached = stays_cached && turn > 0;
            // SAFETY: the caller's promises are passed on, and no two tasks share a number of `out`.
            SCRATCH.with_borrow_mut(|scratch| unsafe {
                part.take_pieces(
                    &tasks[task],
                    [piece_rows, step],
                    [partial, upcoming],
                    is_cached,
                    scratch,
                )
            });
        });
    }

    fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let part = |whole: Window| whole.part(rows.clone(), columns.clone());
        Self {
            out: part(self.out),
            a: self.a.rows(rows.clone()),
            b: self.b.part(0..self.b.rows, columns.clone()),
            packed: self.packed.map(|panels| panels.from(0, columns.start, self.kernel.width)),
            addend: self.addend.map(part),
            ..self
        }
    }

    /// `partial` holds the sums between steps, and may be `out`. `upcoming` is the first block of the
    /// task that is likely to follow.
    unsafe fn take_pieces(
        self,
        progress: &Progress,
        [piece_rows, step]: [usize; 2],
        [partial, upcoming]: [Window; 2],
        is_cached: bool,
        scratch: &mut Scratch,
    ) {
        let Self { kernel, a, b, .. } = self;
        assert!(Panels::room(step / kernel.terms, b.columns, kernel.width) <= LARGEST_BLOCK);
        let room = scratch.block.as_mut_ptr();
        let mut step_in_room = None;
        let mut ahead = Ahead { block: b.rows(0..0).lines(), band: None, is_cached };
        while let Some(piece) = progress.take() {
            let depth = piece.step * step..(piece.step + 1) * step;
            let (next_depth, is_last) = (depth.end..depth.end + step, depth.end >= b.rows);
            let block = b.rows(depth.clone());
            if self.packed.is_none() && step_in_room.replace(piece.step) != Some(piece.step) {
                // SAFETY: there is room, as asserted.
                unsafe { (kernel.pack)(block, room) };
                ahead.block = if is_last { upcoming } else { b.rows(next_depth.clone()) }.lines();
            }
            let rows = piece.index * piece_rows..(piece.index + 1) * piece_rows;
            let addend = if piece.step == 0 { self.addend } else { Some(partial) };
            let pass = Pass {
                out: if is_last { self.out } else { partial }.rows(rows.clone()),
                a: a.part(rows.clone(), depth.clone()),
                block: match self.packed {
                    Some(panels) => panels.from(depth.start / kernel.terms, 0, kernel.width),
                    None => Panels::at(room, block.rows.div_ceil(kernel.terms), kernel.width),
                },
                addend: addend.map(|addend| addend.rows(rows.clone())),
                next_a: match rows.end < a.rows {
                    true => a.part(rows.end..rows.end + piece_rows, depth),
                    false => a.part(0..piece_rows, next_depth),
                },
                room: scratch.band.as_mut_ptr(),
            };
            piece.wait_for_earlier_steps();
            // SAFETY: these rows are this piece's alone, now that the earlier steps have ended.
            unsafe { (kernel.pass)(pass, &mut ahead) };
        }
    }
}

/// The rectangles down and across that finish soonest, given that a block must fit in the cache.
fn grid([rows, columns]: [usize; 2], block_panels: usize, threads: usize) -> [usize; 2] {
    let strips = rows.div_ceil(ROW_UNIT);
    let panels = columns.div_ceil(COLUMN_UNIT);
    let least_across = panels.div_ceil(block_panels);
    let filling =
        |down: usize| [down, ((down * least_across).next_multiple_of(threads) / down).min(panels)];
    let time = |&[down, across]: &[usize; 2]| {
        let cost = |rows: usize, columns: usize| rows * columns + PACKING_COST * (rows + columns);
        let tallest = rows.min(strips.div_ceil(down) * ROW_UNIT);
        let largest = cost(tallest, columns.min(panels.div_ceil(across) * COLUMN_UNIT));
        let all = rows * columns + PACKING_COST * (rows * across + columns * down);
        largest.max(all / threads)
    };
    (1..=threads.min(strips)).map(filling).min_by_key(time).unwrap_or([1, least_across])
}
