//! The innermost loop: a tile of the result, summed in registers.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::sync::atomic::{Ordering, compiler_fence};

use super::packing::Panels;
use super::vectors::Vector;
use super::window::{LINE_BYTES, Lines, Window, prefetch_to_write};
use super::words::Words;
use crate::cpu::number::{Number, bf16};

/// The steps between two prefetches. More at once would stall the loads that are needed now.
const STEPS: usize = 4;

/// The strip's rows are adjacent if it `IS_TURNED`, and else its words.
#[derive(Clone, Copy)]
pub(super) struct Tile<const IS_TURNED: bool> {
    pub out: Window,
    pub addend: Option<Window>,
    pub strip: *const f32,
    /// The strip's, between those that are not adjacent.
    pub stride: usize,
    pub panels: Panels,
    pub words: usize,
}

impl<const IS_TURNED: bool> Tile<IS_TURNED> {
    /// `ahead` is prefetched meanwhile.
    ///
    /// # Safety
    /// The processor must have `W`. `out` must be writable for `dims`, which are no larger than
    /// `ROWS` by `VECTORS`. The strip and the panels must have `words`.
    #[inline(always)]
    pub unsafe fn compute<W: Words, const ROWS: usize, const VECTORS: usize>(
        &self,
        dims: [usize; 2],
        ahead: &mut Lines,
    ) {
        // In one function with other shapes, the compiler would spill some sums.
        W::apart(
            #[inline(always)]
            || self.sum::<W, ROWS, VECTORS>(dims, ahead),
        );
    }

    #[inline(always)]
    unsafe fn sum<W: Words, const ROWS: usize, const VECTORS: usize>(
        self,
        dims: [usize; 2],
        ahead: &mut Lines,
    ) {
        let mut sums = [[W::Vector::splat(0.0); VECTORS]; ROWS];
        let mut factors = [self.strip, self.panels.start];
        let mut rounds = self.words / STEPS;
        for row in 0..rounds.min(dims[0]) {
            let run = self.out.run(row);
            for offset in (0..VECTORS * size_of::<W::Vector>()).step_by(LINE_BYTES) {
                prefetch_to_write(run.wrapping_add(offset));
            }
            prefetch_to_write(self.out.shifted(0, dims[1] - 1).run(row));
            self.add_products::<W, ROWS, VECTORS>(&mut sums, &mut factors, STEPS);
            rounds -= 1;
        }
        // A copy stays in registers.
        let mut lines = *ahead;
        for _ in 0..rounds.min(lines.left) {
            lines.fetch_next();
            self.add_products::<W, ROWS, VECTORS>(&mut sums, &mut factors, STEPS);
            rounds -= 1;
        }
        *ahead = lines;
        for _ in 0..rounds {
            self.add_products::<W, ROWS, VECTORS>(&mut sums, &mut factors, STEPS);
        }
        self.add_products::<W, ROWS, VECTORS>(&mut sums, &mut factors, self.words % STEPS);
        let whole = [ROWS, VECTORS * W::Vector::LANES];
        if dims == whole { self.finish(sums, whole) } else { self.finish(sums, dims) }
    }

    #[inline(always)]
    unsafe fn add_products<W: Words, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[W::Vector; VECTORS]; ROWS],
        [strip, panel]: &mut [*const f32; 2],
        steps: usize,
    ) {
        let [down, along] = if IS_TURNED { [1, self.stride] } else { [self.stride, 1] };
        for _ in 0..steps {
            for row in 0..ROWS {
                let a = W::Vector::splat(*strip.add(row * down));
                for vector in 0..VECTORS {
                    let place = vector / 2 * self.panels.stride + vector % 2 * W::Vector::LANES;
                    let b = W::Vector::load(panel.add(place));
                    sums[row][vector] = W::plus_product(sums[row][vector], a, b);
                }
            }
            (*strip, *panel) = (strip.add(along), panel.add(2 * W::Vector::LANES));
            // Or the compiler would load for later steps early, and run out of registers.
            compiler_fence(Ordering::SeqCst);
        }
    }

    /// Where `dims` are constants, the sums stay in registers.
    #[inline(always)]
    unsafe fn finish<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        dims: [usize; 2],
    ) {
        match self.addend {
            Some(addend) if addend.is_bf16() => {
                add::<V, bf16, ROWS, VECTORS>(&mut sums, addend, dims)
            }
            Some(addend) => add::<V, f32, ROWS, VECTORS>(&mut sums, addend, dims),
            None => {}
        }
        match self.out.is_bf16() {
            true => store::<V, bf16, ROWS, VECTORS>(&sums, self.out, dims),
            false => store::<V, f32, ROWS, VECTORS>(&sums, self.out, dims),
        }
    }
}

#[inline(always)]
unsafe fn add<V: Vector, T: Number, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    addend: Window,
    [rows, columns]: [usize; 2],
) {
    for row in 0..rows {
        for vector in 0..columns.div_ceil(V::LANES) {
            let from = addend.run(row).add(vector * V::LANES * size_of::<T>());
            let part = V::load_first::<T>(from, columns - vector * V::LANES);
            sums[row][vector] = sums[row][vector].plus(part);
        }
    }
}

#[inline(always)]
unsafe fn store<V: Vector, T: Number, const ROWS: usize, const VECTORS: usize>(
    sums: &[[V; VECTORS]; ROWS],
    out: Window,
    [rows, columns]: [usize; 2],
) {
    for row in 0..rows {
        for vector in 0..columns.div_ceil(V::LANES) {
            let to = out.run(row).add(vector * V::LANES * size_of::<T>());
            sums[row][vector].store_first::<T>(to, columns - vector * V::LANES);
        }
    }
}
