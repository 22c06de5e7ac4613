//! The innermost loop: a tile of the result, summed in registers.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::vectors::Vector;
use super::window::{Lines, Window};
use super::words::Words;
use crate::cpu::number::{Number, bf16};

/// The steps between two prefetches. More at once would stall the loads that are needed now.
const STEPS: usize = 4;

pub(super) struct Tile {
    pub out: Window,
    pub addend: Option<Window>,
    pub strip: *const f32,
    pub panel: *const f32,
    pub words: usize,
}

impl Tile {
    /// `DOWN` and `ALONG` are the strip's strides. `ahead` is prefetched meanwhile, in order.
    ///
    /// # Safety
    /// The processor must have `W`. `out` must be writable, and no larger than `ROWS` by `VECTORS`.
    /// The strip and the panel must be packed to `words`.
    #[inline(always)]
    pub unsafe fn compute<
        W: Words,
        const ROWS: usize,
        const VECTORS: usize,
        const DOWN: usize,
        const ALONG: usize,
    >(
        &self,
        ahead: &mut [Lines; 2],
    ) {
        let mut sums = [[W::Vector::splat(0.0); VECTORS]; ROWS];
        let mut own = self.out.lines();
        let mut strip = self.strip;
        let mut panel = self.panel;
        for _ in 0..self.words / STEPS {
            _ = own.fetch_next() || ahead[0].fetch_next() || ahead[1].fetch_next();
            for _ in 0..STEPS {
                add_products::<W, ROWS, VECTORS, DOWN>(&mut sums, strip, panel);
                strip = strip.add(ALONG);
                panel = panel.add(2 * W::Vector::LANES);
            }
        }
        for _ in 0..self.words % STEPS {
            add_products::<W, ROWS, VECTORS, DOWN>(&mut sums, strip, panel);
            strip = strip.add(ALONG);
            panel = panel.add(2 * W::Vector::LANES);
        }

        match [self.out.rows, self.out.columns] == [ROWS, VECTORS * W::Vector::LANES] {
            true => self.finish(sums, [ROWS, VECTORS * W::Vector::LANES]),
            false => self.finish(sums, [self.out.rows, self.out.columns]),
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
            let from =
                addend.at(0, 0).add(row * addend.stride + vector * V::LANES * size_of::<T>());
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
            let to = out.at(0, 0).add(row * out.stride + vector * V::LANES * size_of::<T>());
            sums[row][vector].store_first::<T>(to, columns - vector * V::LANES);
        }
    }
}

#[inline(always)]
unsafe fn add_products<W: Words, const ROWS: usize, const VECTORS: usize, const DOWN: usize>(
    sums: &mut [[W::Vector; VECTORS]; ROWS],
    strip: *const f32,
    panel: *const f32,
) {
    for row in 0..ROWS {
        let a = W::Vector::splat(*strip.add(row * DOWN));
        for vector in 0..VECTORS {
            let b = W::Vector::load(panel.add(vector * W::Vector::LANES));
            sums[row][vector] = W::plus_product(sums[row][vector], a, b);
        }
    }
}
