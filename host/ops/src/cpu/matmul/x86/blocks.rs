//! One thread's rectangle. A block of `b` stays in the second-level cache while strips of `a` pass it.
#![allow(unsafe_op_in_unsafe_fn)]

use super::packing::{pack_block, pack_strip};
use super::tile::Tile;
use super::vectors::Vector;
use super::window::{LINE, Lines, Window};

const MOST_DEPTH: usize = 384;
pub(super) const BLOCK_NUMBERS: usize = MOST_DEPTH * 288;
/// Not a power of two, or a strip's rows would compete for the same places in the cache.
const STRIP_STRIDE: usize = MOST_DEPTH + LINE;

#[repr(C, align(64))]
pub(super) struct Scratch {
    block: [f32; BLOCK_NUMBERS],
    strip: [f32; MOST_DEPTH * LINE],
}

impl Scratch {
    pub fn new() -> Box<Self> {
        // SAFETY: zero bits are a number.
        unsafe { Box::new_zeroed().assume_init() }
    }
}

/// The depth of each of a product's nearly equal blocks.
pub(super) fn depth_step(depth: usize) -> usize {
    depth.div_ceil(depth.div_ceil(MOST_DEPTH)).next_multiple_of(LINE)
}

/// `out = a · b + addend`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub out: Window,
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
    /// The processor must have `V`. The windows must be valid and agree in shape, and nothing else
    /// may use `out`.
    #[inline(always)]
    pub unsafe fn compute<V: Vector, const ROWS: usize, const HALF: usize>(
        self,
        scratch: &mut Scratch,
    ) {
        let Self { out, a, b, mut addend, upcoming } = self;
        let (step, columns) = (depth_step(b.rows), 0..b.columns);
        assert!(step * b.columns.next_multiple_of(2 * V::LANES) <= BLOCK_NUMBERS);
        for start in (0..b.rows).step_by(step) {
            let depth = start..start + step;
            let next_depth = start + step..start + 2 * step;
            pack_block::<V>(b.part(depth.clone(), columns.clone()), scratch.block.as_mut_ptr());
            let is_last = next_depth.start >= b.rows;
            let mut next_block =
                if is_last { upcoming } else { b.part(next_depth.clone(), columns.clone()) }
                    .lines();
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
                    true => strip.pass::<V, ROWS, HALF, 1, LINE>(scratch, &mut ahead),
                    false => strip.pass::<V, ROWS, HALF, STRIP_STRIDE, 1>(scratch, &mut ahead),
                }
                [_, next_block] = ahead;
            }
            addend = Some(out);
        }
    }

    /// One strip, across the packed block.
    #[inline(always)]
    unsafe fn pass<
        V: Vector,
        const ROWS: usize,
        const HALF: usize,
        const DOWN: usize,
        const ALONG: usize,
    >(
        self,
        scratch: &mut Scratch,
        ahead: &mut [Lines; 2],
    ) {
        let (width, depth) = (2 * V::LANES, self.a.columns);
        pack_strip::<V>(self.a, scratch.strip.as_mut_ptr(), DOWN.max(ALONG));
        for first in (0..self.out.columns).step_by(width) {
            let part = |whole: Window| whole.part(0..ROWS, first..first + width);
            let tile = Tile {
                out: part(self.out),
                addend: self.addend.map(part),
                strip: scratch.strip.as_ptr(),
                panel: scratch.block.as_ptr().add(first * depth),
                depth,
            };
            if tile.out.columns <= V::LANES {
                tile.compute::<V, ROWS, 1, DOWN, ALONG>(ahead);
            } else if tile.out.rows <= HALF {
                tile.compute::<V, HALF, 2, DOWN, ALONG>(ahead);
            } else {
                tile.compute::<V, ROWS, 2, DOWN, ALONG>(ahead);
            }
        }
    }
}
