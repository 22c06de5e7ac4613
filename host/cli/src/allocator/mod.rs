//! The allocator: mimalloc, and a heap for training's tensors. The system's returns large buffers
//! to the kernel, and each step would fault them in again.
#![allow(unsafe_code)]

mod heap;

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, Ordering};

use mimalloc::MiMalloc;
use recipec_data::confinement::charge;

use self::heap::{Block, Heap};

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;
static LAST_WORDS: OnceLock<String> = OnceLock::new();
static HEAP: OnceLock<Heap> = OnceLock::new();
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
/// A thread adds to the shared count only after this much, so that threads seldom meet there.
const UNCOUNTED_BYTES: usize = 1 << 16;
const LEAST_HEAP_BYTES: usize = 1 << 17;

thread_local! {
    static UNCOUNTED: Cell<isize> = const { Cell::new(0) };
}

struct Explaining;

/// What is allocated and not yet freed.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Ordering::Relaxed).max(0) as usize
}

#[inline]
fn count(bytes: isize) {
    charge(bytes);
    let own = UNCOUNTED.get() + bytes;
    if own.unsigned_abs() < UNCOUNTED_BYTES {
        return UNCOUNTED.set(own);
    }
    UNCOUNTED.set(0);
    LIVE_BYTES.fetch_add(own, Ordering::Relaxed);
}

/// From now on, running out of memory prints `line` and exits with 1, instead of aborting.
pub fn explain_exhaustion(line: String) {
    _ = LAST_WORDS.set(line);
}

/// From now on, large blocks lie side by side, and stay with the process when they are freed.
/// Otherwise a step of more than a second would fault its activations in again, which took a tenth
/// of its time.
pub fn keep_tensors_in_heap() {
    HEAP.get_or_init(Heap::new);
}

fn is_large(layout: Layout) -> bool {
    layout.size() >= LEAST_HEAP_BYTES && layout.align() <= heap::ALIGNMENT
}

fn from_heap(layout: Layout) -> Option<Block> {
    is_large(layout).then(|| HEAP.get()?.take(layout.size())).flatten()
}

fn checked(pointer: *mut u8) -> *mut u8 {
    if pointer.is_null()
        && let Some(line) = LAST_WORDS.get()
    {
        _ = writeln!(std::io::stderr(), "{line}");
        signal_hook::low_level::exit(1)
    }
    pointer
}

// SAFETY: a block goes back to where it came from. `checked` allocates nothing, and `count` only on
// its way out of the process, before either allocator is entered.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        match from_heap(layout) {
            Some(block) => block.pointer,
            // SAFETY: the caller's promises are those that mimalloc needs.
            None => checked(unsafe { MiMalloc.alloc(layout) }),
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        let Some(Block { pointer, reused_bytes }) = from_heap(layout) else {
            // SAFETY: as for `alloc`.
            return checked(unsafe { MiMalloc.alloc_zeroed(layout) });
        };
        // SAFETY: these bytes are within the block.
        unsafe { pointer.write_bytes(0, reused_bytes.min(layout.size())) };
        pointer
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a block of `layout`, and a `size` that suits its alignment.
        unsafe {
            let resized = Layout::from_size_align_unchecked(size, layout.align());
            if HEAP.get().is_none() || !(is_large(layout) || is_large(resized)) {
                count(size as isize - layout.size() as isize);
                return checked(MiMalloc.realloc(pointer, layout, size));
            }
            let moved = self.alloc(resized);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(pointer, size.min(layout.size()));
                self.dealloc(pointer, layout);
            }
            moved
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller promises a block of `layout` that is not used again.
        unsafe {
            match HEAP.get().filter(|heap| heap.holds(pointer)) {
                Some(heap) => heap.give_back(pointer, layout.size()),
                None => MiMalloc.dealloc(pointer, layout),
            }
        }
    }
}
