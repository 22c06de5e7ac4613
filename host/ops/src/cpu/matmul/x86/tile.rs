//! The innermost loops: tiles of the result, each summed in registers.

#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use super::packing::Panels;
use super::vectors::{MOST_LANES, Vector};
use super::window::{LINE_BYTES, Lines, Window, prefetch, prefetch_to_write};
use super::words::Words;
use crate::cpu::number::{Number, bf16};

/// The steps between two prefetches. More at once would stall the loads that are needed now.
pub(super) const STEPS: usize = 4;
/// The rounds of `STEPS` between prefetches of different rows, which may each have to look up a page.
const ROW_ROUNDS: usize = 4;

/// Where a band's words lie.
#[derive(Clone, Copy)]
pub(super) struct Strips {
    pub start: *const f32,
    /// Within a strip, between those that are not adjacent.
    pub stride: usize,
    /// The numbers before a strip, for each row above it.
    pub pitch: usize,
}

/// `out = strips · panels + addend`. A strip's rows are adjacent if it `IS_TURNED`, and else its words.
#[derive(Clone, Copy)]
pub(super) struct Tiles<const IS_TURNED: bool> {
    pub out: Window,
    pub addend: Option<Window>,
    pub strips: Strips,
    pub panels: Panels,
    pub words: usize,
}

impl<const IS_TURNED: bool> Tiles<IS_TURNED> {
    /// Covers `out` with tiles, strip by strip. `ahead` is prefetched meanwhile, in its order.
    ///
    /// # Safety
    /// The processor must have `W`. `out` must be writable, and its strips and panels must have
    /// `words` for whole tiles.
    #[inline(always)]
    pub unsafe fn compute<W: Words, const ROWS: usize, const VECTORS: usize>(
        self,
        ahead: &mut [Lines; 2],
    ) {
        let (Window { rows, columns, .. }, width) = (self.out, VECTORS * W::Vector::LANES);
        let is_plain = W::Vector::LANES < MOST_LANES
            && VECTORS > 1
            && rows.is_multiple_of(ROWS)
            && columns.is_multiple_of(width)
            && self.words >= STEPS
            && !(self.out.is_bf16() || self.addend.is_some_and(Window::is_bf16));
        // In one function with other cases, the compiler would spill some sums. A call for each
        // tile would cost up to 3%.
        match self.addend {
            _ if !is_plain => W::apart(
                #[inline(always)]
                move || self.cover::<W, ROWS, VECTORS, false>(ahead),
            ),
            None => W::apart(
                #[inline(always)]
                move || Self { addend: None, ..self }.cover::<W, ROWS, VECTORS, true>(ahead),
            ),
            Some(addend) => W::apart(
                #[inline(always)]
                move || {
                    Self { addend: Some(addend), ..self }.cover::<W, ROWS, VECTORS, true>(ahead)
                },
            ),
        }
    }

    #[inline(always)]
    unsafe fn cover<W: Words, const ROWS: usize, const VECTORS: usize, const IS_PLAIN: bool>(
        self,
        ahead: &mut [Lines; 2],
    ) {
        let (Window { rows, columns, .. }, width) = (self.out, VECTORS * W::Vector::LANES);
        for top in (0..rows).step_by(ROWS) {
            let mut tile = self.shifted::<W>(top, 0);
            for left in (0..columns).step_by(width) {
                let dims = [ROWS.min(rows - top), width.min(columns - left)];
                let ahead = &mut ahead[usize::from(ahead[0].left == 0)];
                match IS_PLAIN {
                    true => tile.sum_plain::<W, ROWS, VECTORS>(left, ahead),
                    false => tile.sum::<W, ROWS, VECTORS>(dims, ahead),
                }
                tile = tile.shifted::<W>(0, width);
            }
        }
    }

    /// `columns` are whole panels, unless nothing follows.
    #[inline(always)]
    fn shifted<W: Words>(self, rows: usize, columns: usize) -> Self {
        let start = self.strips.start.wrapping_add(rows * self.strips.pitch);
        Self {
            out: self.out.shifted(rows, columns),
            addend: self.addend.map(|addend| addend.shifted(rows, columns)),
            strips: Strips { start, ..self.strips },
            panels: self.panels.from(0, columns, 2 * W::Vector::LANES),
            ..self
        }
    }

    #[inline(always)]
    pub fn part<W: Words>(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let shifted = self.shifted::<W>(rows.start, columns.start);
        Self { out: self.out.part(rows, columns), ..shifted }
    }

    /// The first tile, which is cut to `dims`.
    #[inline(always)]
    unsafe fn sum<W: Words, const ROWS: usize, const VECTORS: usize>(
        self,
        dims: [usize; 2],
        ahead: &mut Lines,
    ) {
        let mut sums = [[W::Vector::splat(0.0); VECTORS]; ROWS];
        let mut factors = [self.strips.start, self.panels.start];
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
        self.add_while_fetching::<W, ROWS, VECTORS>(&mut sums, &mut factors, rounds, ahead);
        let whole = [ROWS, VECTORS * W::Vector::LANES];
        if dims == whole { self.finish(sums, whole) } else { self.finish(sums, dims) }
    }

    /// The first tile, which is whole and in f32. Its rows end one after another, because more than
    /// four vector stores together stall a Zen 3. It prefetches the next strip at this `word`.
    #[inline(always)]
    unsafe fn sum_plain<W: Words, const ROWS: usize, const VECTORS: usize>(
        self,
        word: usize,
        ahead: &mut Lines,
    ) {
        let mut sums = [[W::Vector::splat(0.0); VECTORS]; ROWS];
        let mut factors = [self.strips.start, self.panels.start];
        let ([down, along], rounds) = (self.strides(), self.words / STEPS - 1);
        let spent = 2 * ROWS * ROW_ROUNDS;
        if rounds >= 2 * spent {
            // Late, or the panel would push the result's lines out of the first-level cache again.
            self.add_while_fetching::<W, ROWS, VECTORS>(
                &mut sums,
                &mut factors,
                rounds - spent,
                ahead,
            );
            let next = self.shifted::<W>(ROWS, 0).strips.start.wrapping_add(word * along);
            for row in 0..2 * ROWS {
                match row.checked_sub(ROWS) {
                    None => prefetch(next.wrapping_add(row * down).cast()),
                    Some(row) => prefetch_to_write(self.out.run(row)),
                }
                for _ in 0..ROW_ROUNDS {
                    self.add_products::<W, ROWS, VECTORS>(&mut sums, &mut factors, STEPS);
                }
            }
        } else if rounds >= ROWS {
            for row in 0..ROWS {
                prefetch_to_write(self.out.run(row));
                self.add_products::<W, ROWS, VECTORS>(&mut sums, &mut factors, STEPS);
            }
            self.add_while_fetching::<W, ROWS, VECTORS>(
                &mut sums,
                &mut factors,
                rounds - ROWS,
                ahead,
            );
        } else {
            // As in an adapter's tiles, which lose 3% to a branch in the loop above.
            (0..ROWS).for_each(|row| prefetch_to_write(self.out.run(row)));
            self.add_while_fetching::<W, ROWS, VECTORS>(&mut sums, &mut factors, rounds, ahead);
        }
        let [strip, panel] = factors;
        let dims = [1, VECTORS * W::Vector::LANES];
        for row in 0..ROWS {
            let (mut sums, mut factors) = ([sums[row]], [strip.add(row * down), panel]);
            self.add_products::<W, 1, VECTORS>(&mut sums, &mut factors, STEPS);
            if let Some(addend) = self.addend {
                add::<_, f32, 1, VECTORS>(&mut sums, addend.shifted(row, 0), dims);
            }
            store::<_, f32, 1, VECTORS>(&sums, self.out.shifted(row, 0), dims);
        }
    }

    /// So many rounds of `STEPS`, and then the words that fill none.
    #[inline(always)]
    unsafe fn add_while_fetching<W: Words, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[W::Vector; VECTORS]; ROWS],
        factors: &mut [*const f32; 2],
        mut rounds: usize,
        ahead: &mut Lines,
    ) {
        if ahead.left > 0 {
            // A copy stays in registers.
            let mut lines = *ahead;
            for _ in 0..rounds.min(lines.left) {
                lines.fetch_next();
                self.add_products::<W, ROWS, VECTORS>(sums, factors, STEPS);
                rounds -= 1;
            }
            *ahead = lines;
        }
        for _ in 0..rounds {
            self.add_products::<W, ROWS, VECTORS>(sums, factors, STEPS);
        }
        self.add_products::<W, ROWS, VECTORS>(sums, factors, self.words % STEPS);
    }

    /// Of a strip, between its rows and between its words.
    #[inline(always)]
    fn strides(&self) -> [usize; 2] {
        if IS_TURNED { [1, self.strips.stride] } else { [self.strips.stride, 1] }
    }

    #[inline(always)]
    unsafe fn add_products<W: Words, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[W::Vector; VECTORS]; ROWS],
        [strip, panel]: &mut [*const f32; 2],
        steps: usize,
    ) {
        let [down, along] = self.strides();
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
