//! Where training's tensors live: one stretch of addresses, given out by best fit and never returned.
//!
//! mimalloc sorts blocks into chunks of 32 MiB by their size, and kept up to 1.7 times what was live.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use range_alloc::RangeAllocator;
use rustix::mm::{self, MapFlags, ProtFlags};

/// A cache line.
pub const ALIGNMENT: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

thread_local! {
    /// The list of free ranges may grow while it is locked.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

pub struct Heap {
    start: usize,
    mapped_end: AtomicUsize,
    /// It ends where the highest block that there ever was did.
    ranges: Mutex<RangeAllocator<usize>>,
}

pub struct Block {
    pub pointer: *mut u8,
    /// The bytes after these are fresh from the kernel, and so zero.
    pub reused_bytes: usize,
}

impl Heap {
    /// Halfway to the stack, where nothing else is mapped. To reserve addresses would count
    /// against `ulimit -v`.
    pub fn new() -> Self {
        let local = 0_u8;
        Self::at((&raw const local).addr() / 2)
    }

    fn at(address: usize) -> Self {
        let start = address.next_multiple_of(HUGE_PAGE);
        let ranges = Mutex::new(RangeAllocator::new(start..start));
        Self { start, mapped_end: AtomicUsize::new(start), ranges }
    }

    pub fn holds(&self, pointer: *mut u8) -> bool {
        (self.start..self.mapped_end.load(Ordering::Relaxed)).contains(&pointer.addr())
    }

    /// `None` if the heap cannot grow.
    pub fn take(&self, bytes: usize) -> Option<Block> {
        if IS_INSIDE.get() {
            return None;
        }
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        self.with_ranges(|ranges| {
            let fresh = ranges.initial_range().end;
            let range = ranges.allocate_range(bytes).ok().or_else(|| {
                let used = ranges.allocated_ranges().last().map_or(self.start, |last| last.end);
                self.map_until(used + bytes)?;
                ranges.grow_to(used + bytes);
                ranges.allocate_range(bytes).ok()
            })?;
            let pointer = ptr::with_exposed_provenance_mut(range.start);
            Some(Block { pointer, reused_bytes: fresh - range.start })
        })
    }

    /// # Safety
    /// `pointer` came from [`Self::take`] with these `bytes`, and is not used again.
    pub unsafe fn give_back(&self, pointer: *mut u8, bytes: usize) {
        let range = pointer.addr()..pointer.addr() + bytes.next_multiple_of(ALIGNMENT);
        self.with_ranges(|ranges| ranges.free_range(range));
    }

    fn with_ranges<T>(&self, change: impl FnOnce(&mut RangeAllocator<usize>) -> T) -> T {
        IS_INSIDE.set(true);
        let result = change(&mut self.ranges.lock().unwrap_or_else(PoisonError::into_inner));
        IS_INSIDE.set(false);
        result
    }

    fn map_until(&self, end: usize) -> Option<()> {
        let mapped_end = self.mapped_end.load(Ordering::Relaxed);
        let bytes = end.next_multiple_of(HUGE_PAGE) - mapped_end;
        if bytes == 0 {
            return Some(());
        }
        let (wanted, access) =
            (ptr::without_provenance_mut(mapped_end), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the address is only a hint, so no mapping is replaced, and only the new one is changed.
        unsafe {
            let pages = mm::mmap_anonymous(wanted, bytes, access, MapFlags::PRIVATE).ok()?;
            if pages.expose_provenance() != mapped_end {
                _ = mm::munmap(pages, bytes);
                return None;
            }
            #[cfg(target_os = "linux")]
            let _ = mm::madvise(pages, bytes, mm::Advice::LinuxHugepage);
        }
        self.mapped_end.store(mapped_end + bytes, Ordering::Relaxed);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    const MIB: usize = 1 << 20;

    /// Tests run at once, so each has addresses of its own.
    fn heap(number: usize) -> Heap {
        Heap::at(Heap::new().start + (number << 34))
    }

    #[test]
    fn blocks_keep_their_bytes_and_fresh_ones_are_zero() {
        let (heap, mut random) = (heap(1), StdRng::seed_from_u64(0));
        let mut live: Vec<(&mut [u8], u8)> = Vec::new();
        for mark in (1..=255).cycle().take(2000) {
            if random.random_range(0..40) < live.len() {
                let (bytes, mark) = live.swap_remove(random.random_range(0..live.len()));
                assert!(bytes.iter().all(|&byte| byte == mark));
                // SAFETY: it was taken below.
                unsafe { heap.give_back(bytes.as_mut_ptr(), bytes.len()) };
                continue;
            }
            let len = random.random_range(1..MIB);
            let Block { pointer, reused_bytes } = heap.take(len).unwrap();
            assert!(heap.holds(pointer) && pointer.addr().is_multiple_of(ALIGNMENT));
            // SAFETY: the block is mapped and has this length.
            let bytes = unsafe { std::slice::from_raw_parts_mut(pointer, len) };
            assert!(bytes.iter().skip(reused_bytes).all(|&byte| byte == 0));
            bytes.fill(mark);
            live.push((bytes, mark));
        }
        assert!(!heap.holds(live.as_mut_ptr().cast()));
    }

    #[test]
    fn it_grows_only_by_what_a_block_lacks() {
        let heap = heap(2);
        let blocks = [33, 17, 33].map(|size| (heap.take(size * MIB).unwrap().pointer, size * MIB));
        // SAFETY: they were just taken.
        blocks[1..].iter().for_each(|&(pointer, bytes)| unsafe { heap.give_back(pointer, bytes) });
        assert_eq!(heap.take(51 * MIB).unwrap().reused_bytes, 50 * MIB);
        assert_eq!(heap.mapped_end.into_inner() - heap.start, 84 * MIB);
    }

    #[test]
    fn it_stops_at_another_mapping() {
        let heap = heap(3);
        let neighbour = Heap::at(heap.start + 4 * MIB);
        let theirs = neighbour.take(MIB).unwrap().pointer;
        assert!(heap.take(5 * MIB).is_none());
        assert!(heap.take(4 * MIB).is_some() && !heap.holds(theirs));
    }
}
