//! A matrix as a bare pointer, whose rows or columns are contiguous.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2};

/// The numbers in a cache line.
pub(super) const LINE: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Window {
    start: *const f32,
    pub rows: usize,
    pub columns: usize,
    /// From one contiguous run to the next.
    pub stride: usize,
    /// Whether the runs are columns.
    pub is_turned: bool,
}

// SAFETY: it is only an address, and whoever goes through it answers for that.
unsafe impl Sync for Window {}

impl Window {
    pub fn of(view: ArrayView2<f32>) -> Option<Self> {
        let ((rows, columns), strides) = (view.dim(), view.strides());
        let is_turned = strides[1] != 1 && columns > 1;
        let stride = usize::try_from(strides[usize::from(is_turned)]).ok()?;
        let is_contiguous = !is_turned || strides[0] == 1 || rows == 1;
        (is_contiguous && !view.is_empty()).then_some(Self {
            start: view.as_ptr(),
            rows,
            columns,
            stride,
            is_turned,
        })
    }

    pub fn writable(view: &mut ArrayViewMut2<f32>) -> Option<Self> {
        let window = Self::of(view.view()).filter(|window| !window.is_turned)?;
        Some(Self { start: view.as_mut_ptr(), ..window })
    }

    pub fn repeating(row: &[f32], rows: usize) -> Self {
        Self { start: row.as_ptr(), rows, columns: row.len(), stride: 0, is_turned: false }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *const f32 {
        let (run, place) = if self.is_turned { (column, row) } else { (row, column) };
        self.start.wrapping_add(run * self.stride + place)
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
    pub fn lines(self) -> Lines {
        let (runs, len) =
            if self.is_turned { (self.columns, self.rows) } else { (self.rows, self.columns) };
        Lines {
            run: self.start,
            runs: if len == 0 { 0 } else { runs },
            len,
            stride: self.stride,
            place: 0,
        }
    }
}

/// Goes through the cache lines of a window that will soon be needed.
pub(super) struct Lines {
    run: *const f32,
    runs: usize,
    len: usize,
    stride: usize,
    place: usize,
}

impl Lines {
    /// Returns whether there was one left.
    #[inline(always)]
    pub fn fetch_next(&mut self) -> bool {
        if self.runs == 0 {
            return false;
        }
        // SAFETY: a prefetch cannot fault, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(self.run.wrapping_add(self.place).cast()) };
        self.place += LINE;
        if self.place >= self.len + self.run as usize / size_of::<f32>() % LINE {
            self.run = self.run.wrapping_add(self.stride);
            self.runs -= 1;
            self.place = 0;
        }
        true
    }
}
