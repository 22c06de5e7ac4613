//! The innermost loop: a tile of the result, summed in registers.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::vectors::Vector;
use super::window::{LINE_BYTES, Lines, Window, prefetch};
use super::words::Words;
use crate::cpu::number::{Number, bf16};

/// The steps between two prefetches. More at once would stall the loads that are needed now.
const STEPS: usize = 4;

pub(super) struct Tile {
    pub out: Window,
    pub addend: Option<Window>,
    pub strip: *const f32,
    /// The strip's, from row to row and from word to word.
    pub strides: [usize; 2],
    pub panel: *const f32,
    pub words: usize,
}

impl Tile {
    /// `ahead` is prefetched meanwhile.
    ///
    /// # Safety
    /// The processor must have `W`. `out` must be writable for `dims`, which are no larger than
    /// `ROWS` by `VECTORS`. The strip and the panel must have `words`.
    #[inline(always)]
    pub unsafe fn compute<W: Words, const ROWS: usize, const VECTORS: usize>(
        &self,
        dims: [usize; 2],
        ahead: &mut Lines,
    ) {
        let mut sums = [[W::Vector::splat(0.0); VECTORS]; ROWS];
        let mut factors = [self.strip, self.panel];
        let mut rounds = self.words / STEPS;
        for row in 0..rounds.min(dims[0]) {
            let run = self.out.run(row);
            for offset in (0..VECTORS * size_of::<W::Vector>()).step_by(LINE_BYTES) {
                prefetch(run.wrapping_add(offset));
            }
            prefetch(self.out.shifted(dims[1] - 1).run(row));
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
        self.finish(sums, dims);
    }

    #[inline(always)]
    unsafe fn add_products<W: Words, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[W::Vector; VECTORS]; ROWS],
        [strip, panel]: &mut [*const f32; 2],
        steps: usize,
    ) {
        let [down, along] = self.strides;
        for _ in 0..steps {
            for row in 0..ROWS {
                let a = W::Vector::splat(*strip.add(row * down));
                for vector in 0..VECTORS {
                    let b = W::Vector::load(panel.add(vector * W::Vector::LANES));
                    sums[row][vector] = W::plus_product(sums[row][vector], a, b);
                }
            }
            (*strip, *panel) = (strip.add(along), panel.add(2 * W::Vector::LANES));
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
