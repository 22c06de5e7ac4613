//! One thread's rectangle. A block of `b` stays in the second-level cache while strips of `a` pass it.

#![allow(unsafe_op_in_unsafe_fn)]

use super::packing::{pack_block, pack_strip};
use super::tile::Tile;
use super::vectors::{MOST_LANES, Vector};
use super::window::{Lines, Window};
use super::words::Words;

/// It decides the order of sums, so it is the same for all caches.
pub(super) const MOST_WORDS: usize = 384;
pub(super) const LARGEST_BLOCK: usize = MOST_WORDS * 576;
/// Not a power of two, or a strip's rows would compete for the same places in the cache.
const STRIP_STRIDE: usize = MOST_WORDS + MOST_LANES;

#[repr(C, align(64))]
pub(super) struct Packed {
    block: [f32; LARGEST_BLOCK],
    strip: [f32; MOST_WORDS * MOST_LANES],
}

impl Packed {
    pub fn new() -> Box<Self> {
        // SAFETY: zero bits are a number.
        unsafe { Box::new_zeroed().assume_init() }
    }
}

/// The depth of each of a product's nearly equal blocks, where a word holds so many `terms`.
pub(super) fn depth_step(depth: usize, terms: usize) -> usize {
    depth.div_ceil(depth.div_ceil(MOST_WORDS * terms)).next_multiple_of(MOST_LANES * terms)
}

/// `out = a · b + addend`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub out: Window,
    /// Holds the sums between blocks, in f32. It may be `out`.
    pub partial: Window,
    pub a: Window,
    pub b: Window,
    pub addend: Option<Window>,
    /// The first block of the product that is likely to follow.
    pub upcoming: Window,
}

impl Product {
    /// Tiles have `ROWS` rows, and `HALF` where no more are left.
    ///
    /// # Safety
    /// The processor must have `W`. The windows must be valid and agree in shape, and nothing else
    /// may use `out` and `partial`.
    #[inline(always)]
    pub unsafe fn compute<W: Words, const ROWS: usize, const HALF: usize>(
        self,
        packed: &mut Packed,
    ) {
        let Self { a, b, mut addend, upcoming, .. } = self;
        let (step, columns) = (depth_step(b.rows, W::TERMS), 0..b.columns);
        assert!(
            step / W::TERMS * b.columns.next_multiple_of(2 * W::Vector::LANES) <= LARGEST_BLOCK
        );
        for start in (0..b.rows).step_by(step) {
            let depth = start..start + step;
            let next_depth = start + step..start + 2 * step;
            pack_block::<W>(b.part(depth.clone(), columns.clone()), packed.block.as_mut_ptr());
            let (out, next_block) = match next_depth.start >= b.rows {
                true => (self.out, upcoming),
                false => (self.partial, b.part(next_depth.clone(), columns.clone())),
            };
            let mut next_block = next_block.lines();
            for first in (0..out.rows).step_by(ROWS) {
                let rows = first..first + ROWS;
                let next_strip = match rows.end < out.rows {
                    true => a.part(rows.end..rows.end + ROWS, depth.clone()),
                    false => a.part(0..ROWS, next_depth.clone()),
                };
                let strip = Self {
                    out: out.part(rows.clone(), columns.clone()),
                    a: a.part(rows.clone(), depth.clone()),
                    addend: addend.map(|addend| addend.part(rows, columns.clone())),
                    ..self
                };
                let mut ahead = [next_strip.lines(), next_block];
                match a.is_turned {
                    true => strip.pass::<W, ROWS, HALF, 1, MOST_LANES>(packed, &mut ahead),
                    false => strip.pass::<W, ROWS, HALF, STRIP_STRIDE, 1>(packed, &mut ahead),
                }
                [_, next_block] = ahead;
            }
            addend = Some(out);
        }
    }

    /// One strip, across the packed block.
    #[inline(always)]
    unsafe fn pass<
        W: Words,
        const ROWS: usize,
        const HALF: usize,
        const DOWN: usize,
        const ALONG: usize,
    >(
        self,
        packed: &mut Packed,
        ahead: &mut [Lines; 2],
    ) {
        let (width, words) = (2 * W::Vector::LANES, self.a.columns.div_ceil(W::TERMS));
        pack_strip::<W>(self.a, packed.strip.as_mut_ptr(), DOWN.max(ALONG));
        for first in (0..self.out.columns).step_by(width) {
            let part = |whole: Window| whole.part(0..ROWS, first..first + width);
            let tile = Tile {
                out: part(self.out),
                addend: self.addend.map(part),
                strip: packed.strip.as_ptr(),
                panel: packed.block.as_ptr().add(first * words),
                words,
            };
            if tile.out.columns <= W::Vector::LANES {
                tile.compute::<W, ROWS, 1, DOWN, ALONG>(ahead);
            } else if tile.out.rows <= HALF {
                tile.compute::<W, HALF, 2, DOWN, ALONG>(ahead);
            } else {
                tile.compute::<W, ROWS, 2, DOWN, ALONG>(ahead);
            }
        }
    }
}
