//! The allocator. The system's returns large buffers to the kernel, and each step would fault
//! them in again.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, Ordering};

use mimalloc::MiMalloc;
use recipec_data::confinement::charge;

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;
static LAST_WORDS: OnceLock<String> = OnceLock::new();
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
/// A thread adds to the shared count only after this much, so that threads seldom meet there.
const UNCOUNTED_BYTES: usize = 1 << 16;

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

/// Returns what loading has freed, and from now on keeps what is freed. Otherwise a step of more
/// than a second would fault its activations in again, which took a tenth of its time.
pub fn keep_memory_between_steps() {
    /// `mi_option_purge_delay`, which the bindings do not name.
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    // SAFETY: neither call takes a pointer, and an option is one word that any thread may read.
    unsafe {
        libmimalloc_sys::mi_collect(true);
        libmimalloc_sys::mi_option_set(PURGE_DELAY, -1);
    }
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

// SAFETY: each call goes to mimalloc unchanged. `checked` allocates nothing, and `count` only on its
// way out of the process, before mimalloc is entered.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are those that mimalloc needs.
        checked(unsafe { MiMalloc.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as for `alloc`.
        checked(unsafe { MiMalloc.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: as for `alloc`.
        checked(unsafe { MiMalloc.realloc(pointer, layout, size) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as for `alloc`.
        unsafe { MiMalloc.dealloc(pointer, layout) }
    }
}
