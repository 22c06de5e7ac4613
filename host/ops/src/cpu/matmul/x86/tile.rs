//! The innermost loop: a tile of the result, summed in registers.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::vectors::Vector;
use super::window::{Lines, Window};

/// The steps between two prefetches. More at once would stall the loads that are needed now.
const STEPS: usize = 4;

pub(super) struct Tile {
    pub out: Window,
    pub addend: Option<Window>,
    pub strip: *const f32,
    pub panel: *const f32,
    pub depth: usize,
}

impl Tile {
    /// `DOWN` and `ALONG` are the strip's strides. `ahead` is prefetched meanwhile, in order.
    ///
    /// # Safety
    /// The processor must have `V`. `out` must be writable, and no larger than `ROWS` by `VECTORS`.
    /// The strip and the panel must be packed to `depth`.
    #[inline(always)]
    pub unsafe fn compute<
        V: Vector,
        const ROWS: usize,
        const VECTORS: usize,
        const DOWN: usize,
        const ALONG: usize,
    >(
        &self,
        ahead: &mut [Lines; 2],
    ) {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        let mut own = self.out.lines();
        let mut strip = self.strip;
        let mut panel = self.panel;
        for _ in 0..self.depth / STEPS {
            _ = own.fetch_next() || ahead[0].fetch_next() || ahead[1].fetch_next();
            for _ in 0..STEPS {
                add_products::<V, ROWS, VECTORS, DOWN>(&mut sums, strip, panel);
                strip = strip.add(ALONG);
                panel = panel.add(2 * V::LANES);
            }
        }
        for _ in 0..self.depth % STEPS {
            add_products::<V, ROWS, VECTORS, DOWN>(&mut sums, strip, panel);
            strip = strip.add(ALONG);
            panel = panel.add(2 * V::LANES);
        }
        match [self.out.rows, self.out.columns] == [ROWS, VECTORS * V::LANES] {
            true => self.store_whole(sums),
            false => self.store_part(sums),
        }
    }

    #[inline(always)]
    unsafe fn store_whole<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
    ) {
        if let Some(addend) = self.addend {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let from = addend.at(0, 0).add(row * addend.stride + vector * V::LANES);
                    sums[row][vector] = sums[row][vector].plus(V::load(from));
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector].store(
                    self.out.at(0, 0).add(row * self.out.stride + vector * V::LANES).cast_mut(),
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn store_part<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: [[V; VECTORS]; ROWS],
    ) {
        for row in 0..self.out.rows {
            for column in (0..self.out.columns).step_by(V::LANES) {
                let mut sum = sums[row][column / V::LANES];
                let count = self.out.columns - column;
                if let Some(addend) = self.addend {
                    sum = sum.plus(V::load_first(addend.at(row, column), count));
                }
                sum.store_first(self.out.at(row, column).cast_mut(), count);
            }
        }
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector, const ROWS: usize, const VECTORS: usize, const DOWN: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    strip: *const f32,
    panel: *const f32,
) {
    for row in 0..ROWS {
        let a = V::splat(*strip.add(row * DOWN));
        for vector in 0..VECTORS {
            sums[row][vector] =
                sums[row][vector].plus_product(a, V::load(panel.add(vector * V::LANES)));
        }
    }
}
