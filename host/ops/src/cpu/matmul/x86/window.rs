//! A matrix as a bare pointer, whose rows or columns are contiguous.

use std::arch::asm;
use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
use std::hint::select_unpredictable;
use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2};

use crate::cpu::number::Number;

pub(super) const LINE_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Window {
    start: *const u8,
    /// Of a number.
    size: usize,
    pub rows: usize,
    pub columns: usize,
    /// In bytes, from one contiguous run to the next.
    pub stride: usize,
    /// Whether the runs are columns.
    pub is_turned: bool,
}

// SAFETY: it is only an address, and whoever goes through it answers for that.
unsafe impl Sync for Window {}

impl Window {
    pub fn of<T: Number>(view: ArrayView2<T>) -> Option<Self> {
        let ((rows, columns), strides, size) = (view.dim(), view.strides(), size_of::<T>());
        let is_turned = strides[1] != 1 && columns > 1;
        let stride = size * usize::try_from(strides[usize::from(is_turned)]).ok()?;
        let is_contiguous = !is_turned || strides[0] == 1 || rows == 1;
        let window = Self { start: view.as_ptr().cast(), size, rows, columns, stride, is_turned };
        (is_contiguous && !view.is_empty()).then_some(window)
    }

    pub fn writable<T: Number>(view: &mut ArrayViewMut2<T>) -> Option<Self> {
        let window = Self::of(view.view()).filter(|window| !window.is_turned)?;
        Some(Self { start: view.as_mut_ptr().cast(), ..window })
    }

    /// Rows that are `stride` numbers apart.
    pub fn over<T: Number>(start: *const T, [rows, columns]: [usize; 2], stride: usize) -> Self {
        let size = size_of::<T>();
        Self { start: start.cast(), size, rows, columns, stride: size * stride, is_turned: false }
    }

    #[inline(always)]
    pub fn is_bf16(self) -> bool {
        self.size == 2
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *const u8 {
        let (run, place) = if self.is_turned { (column, row) } else { (row, column) };
        self.start.wrapping_add(run * self.stride + place * self.size)
    }

    #[inline(always)]
    pub fn run(self, number: usize) -> *const u8 {
        self.start.wrapping_add(number * self.stride)
    }

    /// As much of the ranges as lies within.
    #[inline(always)]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self {
            start: self.at(rows.start, columns.start),
            rows: rows.end.min(self.rows).saturating_sub(rows.start),
            columns: columns.end.min(self.columns).saturating_sub(columns.start),
            ..self
        }
    }

    #[inline(always)]
    pub fn rows(self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.columns)
    }

    /// The window of the same shape that lies so far down and to the right. It must not be turned.
    #[inline(always)]
    pub fn shifted(self, rows: usize, columns: usize) -> Self {
        Self { start: self.start.wrapping_add(rows * self.stride + columns * self.size), ..self }
    }

    #[inline(always)]
    pub fn lines(self) -> Lines {
        let (runs, len) =
            if self.is_turned { (self.columns, self.rows) } else { (self.rows, self.columns) };
        let offset = if len == 0 { 0 } else { (self.start as usize | self.stride) % LINE_BYTES };
        let len = (offset + len * self.size).next_multiple_of(LINE_BYTES);
        Lines { run: self.start, left: runs * len / LINE_BYTES, len, stride: self.stride, place: 0 }
    }
}

/// Goes through the cache lines of a window that will soon be needed.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    run: *const u8,
    pub left: usize,
    len: usize,
    stride: usize,
    place: usize,
}

impl Lines {
    /// One must be left. It has no branch, whose misses would cost more than it saves.
    #[inline(always)]
    pub fn fetch_next(&mut self) {
        prefetch(self.run.wrapping_add(self.place));
        let place = self.place + LINE_BYTES;
        let is_over = place == self.len;
        self.place = select_unpredictable(is_over, 0, place);
        self.run = select_unpredictable(is_over, self.run.wrapping_add(self.stride), self.run);
        self.left -= 1;
    }

    #[inline(always)]
    pub fn fetch(&mut self, most: usize) {
        (0..most.min(self.left)).for_each(|_| self.fetch_next());
    }
}

#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch cannot fault, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

/// Also takes the line from any other core that has it. Otherwise the store must ask again, which
/// between two chiplets takes longer than a shallow tile.
#[inline(always)]
pub(super) fn prefetch_to_write(address: *const u8) {
    // SAFETY: it cannot fault either, and a processor with AVX2 that lacks it takes it for a no-op.
    unsafe { asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags)) }
}
