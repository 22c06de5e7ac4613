//! The allocator. The system's returns large buffers to the kernel, and each step would fault
//! them in again.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::io::Write;
use std::sync::OnceLock;

use mimalloc::MiMalloc;
use recipec_data::confinement::charge;

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;
static LAST_WORDS: OnceLock<String> = OnceLock::new();

struct Explaining;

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

// SAFETY: each call goes to mimalloc unchanged. `checked` allocates nothing, and `charge` only on its
// way out of the process, before mimalloc is entered.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        charge(layout.size() as isize);
        // SAFETY: the caller's promises are those that mimalloc needs.
        checked(unsafe { MiMalloc.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        charge(layout.size() as isize);
        // SAFETY: as for `alloc`.
        checked(unsafe { MiMalloc.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        charge(size as isize - layout.size() as isize);
        // SAFETY: as for `alloc`.
        checked(unsafe { MiMalloc.realloc(pointer, layout, size) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        charge(-(layout.size() as isize));
        // SAFETY: as for `alloc`.
        unsafe { MiMalloc.dealloc(pointer, layout) }
    }
}
