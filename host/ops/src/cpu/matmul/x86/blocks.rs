//! Some rows of one step of a product. A block of `b` stays in the second-level cache while strips
//! of `a` pass it.

#![allow(unsafe_op_in_unsafe_fn)]

use super::packing::{Panels, pack_band, pack_turned_band};
use super::tile::{Strips, Tiles};
use super::vectors::{MOST_LANES, Vector};
use super::window::{Lines, Window};
use super::words::Words;

/// Of a step, give or take half. It decides the order of sums, so it is the same for all caches.
const USUAL_WORDS: usize = 512;
pub(super) const MOST_WORDS: usize = USUAL_WORDS * 3 / 2;
/// A turned strip takes a cache line for each word, so its blocks are shallower and wider.
const USUAL_TURNED_WORDS: usize = 256;
/// Up to this depth, those lines stay in the caches whatever their stride.
const SHALLOW: usize = 64;
/// With so few columns, as of an adapter, the time goes into reading `a`. Shallow steps do so in order.
const NARROW: usize = 32;
/// Lines that are multiples of this apart compete for the same few places in the caches.
const PAGE_BYTES: usize = 4096;

/// So few rows stay in the first-level cache together, whatever their stride.
pub(super) const STRIP_ROWS: usize = 6;
/// A tile of one vector's width needs more sums than that, or each waits for its last addition.
const TALL_ROWS: usize = 12;
/// For what is left of a power of two after whole strips.
const LOW_ROWS: usize = 4;
/// Strips that are prefetched and packed together. If they are turned, they share cache lines.
pub(super) const BAND_ROWS: usize = 48;
const PACKED_STRIDE: usize = MOST_WORDS + MOST_LANES;
pub(super) const BAND_ROOM: usize = BAND_ROWS * PACKED_STRIDE;

/// The depth of each of a product's nearly equal steps, where a word holds so many `terms`.
pub(super) fn depth_step(a: Window, columns: usize, terms: usize) -> usize {
    if a.is_turned && columns <= NARROW {
        return SHALLOW * terms;
    }
    let usual = terms * if a.is_turned { USUAL_TURNED_WORDS } else { USUAL_WORDS };
    let steps = a.columns.saturating_sub(usual / 2).div_ceil(usual).max(1);
    a.columns.div_ceil(steps).next_multiple_of(MOST_LANES * terms)
}

/// Narrow tiles read a strip so often that a deep, turned one is worth packing by itself.
fn packs_turned_strips(lanes: usize) -> bool {
    lanes < MOST_LANES
}

/// What a thread carries from one pass to the next.
pub(super) struct Ahead {
    /// Of the block that is likely to follow.
    pub block: Lines,
    /// A band that was packed during the one before it.
    pub band: Option<(Window, Strips)>,
    /// Whether `a` is in the last-level cache. The processor then fetches it better by itself.
    pub is_cached: bool,
}

/// `out = a · block + addend`.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub out: Window,
    pub a: Window,
    pub block: Panels,
    pub addend: Option<Window>,
    /// The part of `a` that is likely to follow.
    pub next_a: Window,
    /// For `BAND_ROOM` numbers.
    pub room: *mut f32,
}

impl Pass {
    /// Tiles are up to `WIDE` vectors wide.
    ///
    /// # Safety
    /// The processor must have `W`. The windows and the block must be valid and agree in shape, and
    /// nothing else may use `out` and `room`.
    #[inline(always)]
    pub unsafe fn compute<W: Words, const WIDE: usize>(self, ahead: &mut Ahead) {
        let Self { out, a, addend, .. } = self;
        for first in (0..out.rows).step_by(BAND_ROWS) {
            let rows = first..first + BAND_ROWS;
            let next_a = match rows.end < out.rows {
                true => a.rows(rows.end..rows.end + BAND_ROWS),
                false => self.next_a.rows(0..BAND_ROWS),
            };
            let band = Self {
                out: out.rows(rows.clone()),
                a: a.rows(rows.clone()),
                addend: addend.map(|addend| addend.rows(rows)),
                next_a,
                ..self
            };
            let strips = match ahead.band {
                Some((packed, strips)) if packed == band.a => strips,
                _ => band.strips::<W, WIDE>(),
            };
            let wanted = if ahead.is_cached { next_a.rows(0..0) } else { next_a };
            let mut lines = [wanted.lines(), ahead.block];
            let packed = match a.is_turned {
                true => band.tiles::<W, WIDE, true>(strips, &mut lines),
                false => band.tiles::<W, WIDE, false>(strips, &mut lines),
            };
            (ahead.block, ahead.band) = (lines[1], packed.map(|strips| (next_a, strips)));
        }
    }

    /// A band is packed only if it cannot be read quickly where it lies.
    #[inline(always)]
    unsafe fn strips<W: Words, const WIDE: usize>(self) -> Strips {
        let (a, start) = (self.a, self.a.run(0).cast::<f32>());
        let is_in_words = a.is_bf16() == (W::TERMS == 2)
            && a.columns.is_multiple_of(W::TERMS)
            && (start.addr() | a.stride).is_multiple_of(size_of::<f32>());
        let by_strip = packs_turned_strips(W::Vector::LANES);
        let stays_cached =
            a.columns <= SHALLOW || !(by_strip || a.stride.is_multiple_of(PAGE_BYTES));
        let is_quick = !a.is_turned || (W::TERMS == 1 && stays_cached);
        // A tile reads all of its rows, and those at the right edge are never low.
        let has_edge = !self.out.columns.div_ceil(W::Vector::LANES).is_multiple_of(WIDE);
        let rest = a.rows % STRIP_ROWS;
        let fills_tiles = rest == 0 || (rest == LOW_ROWS && !has_edge);
        if is_in_words && is_quick && fills_tiles {
            let stride = a.stride / size_of::<f32>();
            Strips { start, stride, pitch: if a.is_turned { 1 } else { stride } }
        } else if a.is_turned {
            // A vector is wider than a strip, and its last store must not reach the next one.
            let (stride, pitch) =
                if by_strip { (STRIP_ROWS, a.columns + 1) } else { (BAND_ROWS, 1) };
            pack_turned_band::<W, BAND_ROWS>(a, self.room, [stride, pitch]);
            Strips { start: self.room, stride, pitch }
        } else {
            pack_band::<W>(a, self.room, PACKED_STRIDE);
            Strips { start: self.room, stride: PACKED_STRIDE, pitch: PACKED_STRIDE }
        }
    }

    /// The half of the room that turned `strips` leave free, if they are packed there.
    #[inline(always)]
    fn beside(self, strips: Strips) -> Option<*mut f32> {
        const { assert!(BAND_ROWS * (USUAL_TURNED_WORDS * 3 / 2 + 1) <= BAND_ROOM / 2) };
        let halves = [self.room, self.room.wrapping_add(BAND_ROOM / 2)];
        halves.iter().position(|half| half.cast_const() == strips.start).map(|own| halves[1 - own])
    }

    /// Returns the strips of `next_a`, if it has been packed meanwhile.
    #[inline(always)]
    unsafe fn tiles<W: Words, const WIDE: usize, const IS_TURNED: bool>(
        self,
        strips: Strips,
        ahead: &mut [Lines; 2],
    ) -> Option<Strips> {
        let (Self { out, addend, block: panels, .. }, lanes) = (self, W::Vector::LANES);
        let may_be_tall = match IS_TURNED {
            true => strips.pitch == 1,
            false => !(strips.stride * size_of::<f32>()).is_multiple_of(PAGE_BYTES),
        };
        let is_tall = out.columns <= lanes && out.rows.is_multiple_of(TALL_ROWS) && may_be_tall;
        let words = self.a.columns.div_ceil(W::TERMS);
        let all = Tiles::<IS_TURNED> { out, addend, strips, panels, words };
        if is_tall {
            all.compute::<W, TALL_ROWS, 1>(ahead);
            return None;
        }
        // Smaller tiles are at the lower and the right edge.
        let [rows, vectors] = [out.rows, out.columns.div_ceil(lanes)];
        let low = if rows % STRIP_ROWS <= LOW_ROWS { rows - rows % STRIP_ROWS } else { rows };
        let right = (vectors - vectors % WIDE) * lanes;
        let main = all.part::<W>(0..low, 0..right);
        let can_pack = IS_TURNED && packs_turned_strips(lanes) && main.can_pack(self.next_a);
        let room = self.beside(strips).filter(|_| can_pack);
        if let Some(room) = room {
            main.compute_and_pack(self.next_a, room, &mut ahead[1]);
        } else if right > 0 && low > 0 {
            main.compute::<W, STRIP_ROWS, WIDE>(ahead);
        }
        if right > 0 && low < rows {
            all.part::<W>(low..rows, 0..right).compute::<W, LOW_ROWS, WIDE>(ahead);
        }
        let edge = all.part::<W>(0..rows, right..out.columns);
        match vectors % WIDE {
            1 => edge.compute::<W, STRIP_ROWS, 1>(ahead),
            2 => edge.compute::<W, STRIP_ROWS, 2>(ahead),
            3 => edge.compute::<W, STRIP_ROWS, 3>(ahead),
            _ => {}
        }
        room.map(|room| Strips { start: room, ..strips })
    }
}
