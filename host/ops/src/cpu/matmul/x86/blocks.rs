//! One thread's rectangle. A block of `b` stays in the second-level cache while strips of `a` pass it.

#![allow(unsafe_op_in_unsafe_fn)]

use super::packing::{pack_block, pack_strip, pack_turned_strips};
use super::tile::Tile;
use super::vectors::{MOST_LANES, Vector};
use super::window::{Lines, Window};
use super::words::Words;

/// It decides the order of sums, so it is the same for all caches.
pub(super) const MOST_WORDS: usize = 384;
pub(super) const LARGEST_BLOCK: usize = MOST_WORDS * 576;
/// Not a power of two, or a strip's rows would compete for the same places in the cache.
const STRIP_STRIDE: usize = MOST_WORDS + MOST_LANES;
/// A turned strip takes only part of each cache line, so the strips that share lines are packed together.
const BAND_ROWS: usize = 48;
/// The vectors of each, which likewise are not a power of two.
const TURNED_ROOM: usize = MOST_WORDS + 2;
const STRIPS_ROOM: usize = 4 * TURNED_ROOM * MOST_LANES;
/// In the first-level cache. Fewer rows than this stay there together, whatever their stride.
const CACHE_WAYS: usize = 8;

#[repr(C, align(64))]
pub(super) struct Packed {
    block: [f32; LARGEST_BLOCK],
    strips: [f32; STRIPS_ROOM],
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
    /// Tiles have `ROWS` rows, and `SHORT` where no more are left.
    ///
    /// # Safety
    /// The processor must have `W`. The windows must be valid and agree in shape, and nothing else
    /// may use `out` and `partial`.
    #[inline(always)]
    pub unsafe fn compute<W: Words, const ROWS: usize, const SHORT: usize>(
        self,
        packed: &mut Packed,
    ) {
        let Self { a, b, mut addend, upcoming, .. } = self;
        let (step, columns) = (depth_step(b.rows, W::TERMS), 0..b.columns);
        const { assert!(BAND_ROWS / ROWS * TURNED_ROOM * W::Vector::LANES <= STRIPS_ROOM) };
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
            let band_rows = if a.is_turned { BAND_ROWS } else { ROWS };
            for first in (0..out.rows).step_by(band_rows) {
                let rows = first..first + band_rows;
                let next_band = match rows.end < out.rows {
                    true => a.part(rows.end..rows.end + band_rows, depth.clone()),
                    false => a.part(0..band_rows, next_depth.clone()),
                };
                let band = Self {
                    out: out.part(rows.clone(), columns.clone()),
                    a: a.part(rows.clone(), depth.clone()),
                    addend: addend.map(|addend| addend.part(rows, columns.clone())),
                    ..self
                };
                let mut ahead = [next_band.lines(), next_block];
                band.pass::<W, ROWS, SHORT>(packed, &mut ahead);
                [_, next_block] = ahead;
            }
            addend = Some(out);
        }
    }

    /// Packs a band, unless it is quicker to read it where it lies, and takes it across the block.
    #[inline(always)]
    unsafe fn pass<W: Words, const ROWS: usize, const SHORT: usize>(
        self,
        packed: &mut Packed,
        ahead: &mut [Lines; 2],
    ) {
        let (a, block, to) = (self.a, packed.block.as_ptr(), packed.strips.as_mut_ptr());
        if a.is_turned {
            let lanes = W::Vector::LANES;
            pack_turned_strips::<W, ROWS>(a, to, TURNED_ROOM * lanes);
            return self.tiles::<W, ROWS, SHORT>([to, block], [1, lanes], ahead);
        }
        let (strip, down) = if ROWS < CACHE_WAYS && a.rows == ROWS && !a.is_bf16() {
            (a.run(0).cast(), a.stride / size_of::<f32>())
        } else {
            pack_strip::<W>(a, to, STRIP_STRIDE);
            (to.cast_const(), STRIP_STRIDE)
        };
        self.tiles::<W, ROWS, SHORT>([strip, block], [down, 1], ahead);
    }

    #[inline(always)]
    unsafe fn tiles<W: Words, const ROWS: usize, const SHORT: usize>(
        self,
        [strips, block]: [*const f32; 2],
        strides: [usize; 2],
        ahead: &mut [Lines; 2],
    ) {
        let (width, words) = (2 * W::Vector::LANES, self.a.columns.div_ceil(W::TERMS));
        for strip in 0..self.out.rows.div_ceil(ROWS) {
            let part =
                |whole: Window| whole.part(strip * ROWS..(strip + 1) * ROWS, 0..whole.columns);
            let (out, addend) = (part(self.out), self.addend.map(part));
            for first in (0..out.columns).step_by(width) {
                let tile = Tile {
                    out: out.shifted(first),
                    addend: addend.map(|addend| addend.shifted(first)),
                    strip: strips.add(strip * TURNED_ROOM * W::Vector::LANES),
                    strides,
                    panel: block.add(first * words),
                    words,
                };
                let dims = [out.rows, width.min(out.columns - first)];
                let ahead = &mut ahead[usize::from(ahead[0].left == 0)];
                if dims == [ROWS, width] {
                    tile.compute::<W, ROWS, 2>([ROWS, width], ahead);
                } else if dims[1] <= W::Vector::LANES {
                    tile.compute::<W, ROWS, 1>(dims, ahead);
                } else if dims[0] <= SHORT {
                    tile.compute::<W, SHORT, 2>(dims, ahead);
                } else {
                    tile.compute::<W, ROWS, 2>(dims, ahead);
                }
            }
        }
    }
}
