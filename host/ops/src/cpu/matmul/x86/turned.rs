//! AVX2's tiles for turned strips, as of a weight gradient, which pack the next band as they go.
//!
//! A panel stays in the first-level cache while the strips pass it, which leaves the second free
//! for the packing. They are in assembly, because the compiler's work between tiles costs 2%.

use std::arch::asm;
use std::mem::offset_of;

use super::blocks::{BAND_ROWS, STRIP_ROWS};
use super::tile::{STEPS, Strips, Tiles};
use super::window::{Lines, Window};

const WIDTH: usize = 16;
const WORD_BYTES: usize = STRIP_ROWS * size_of::<f32>();
/// Of the next block. More at once would hold up the first tile.
const LINES_PER_PANEL: usize = 8;

/// What there is no register for, in a column of tiles. A gap is in bytes, from where a tile leaves a
/// pointer to where the next one starts.
struct Column {
    tiles: usize,
    panel: *const f32,
    /// Each has `STEPS` words, and the first kind packs one too. The last round is not counted.
    packing_rounds: usize,
    other_rounds: usize,
    other_words: usize,
    strip_gap: usize,
    from_gap: usize,
    to_gap: usize,
}

/// Adds the products of some words. Row `r` is summed in `ymm{r}` and `ymm1{r}`.
macro_rules! add_products {
    ($count:literal: $($word:literal),*) => {
        concat!(
            ".irp word", $(", ", $word,)*
            r"
              vmovups ymm6, [{panel} + 64 * \word]
              vmovups ymm7, [{panel} + 64 * \word + 32]
              .irp row, 0, 1, 2, 3, 4, 5
                vbroadcastss ymm8, dword ptr [{strip} + 24 * \word + 4 * \row]
                vfmadd231ps ymm\row, ymm8, ymm6
                vfmadd231ps ymm1\row, ymm8, ymm7
              .endr
            .endr
            add {strip}, 24 * ", $count, "
            add {panel}, 64 * ", $count
        )
    };
}

impl<const IS_TURNED: bool> Tiles<IS_TURNED> {
    /// The last words are left for the tile's end.
    fn rounds(&self) -> usize {
        (self.words / STEPS).saturating_sub(1)
    }

    /// Whether the tiles are whole and in f32, and have a round for each word of `next`.
    pub fn can_pack(&self, next: Window) -> bool {
        let most_words = self.words.min(self.out.columns / WIDTH * self.rounds());
        [self.out.rows, next.rows] == [BAND_ROWS; 2]
            && self.out.columns.is_multiple_of(WIDTH)
            && (1..=most_words).contains(&next.columns)
            && self.addend.is_some_and(|addend| !addend.is_bf16())
            && !(self.out.is_bf16() || next.is_bf16())
    }

    /// `next` is laid out in `room` as the strips are.
    ///
    /// # Safety
    /// As for `compute`. The strips must be turned and packed one by one. The tiles must be able to
    /// pack `next`, which must be readable and have the room.
    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn compute_and_pack(self, next: Window, room: *mut f32, ahead: &mut Lines) {
        let Self { out, strips: Strips { pitch, .. }, panels, words, .. } = self;
        let addend = self.addend.expect("it can pack");
        let share = next.columns.div_ceil(out.columns / WIDTH);
        for panel in 0..out.columns / WIDTH {
            let part = next.part(0..BAND_ROWS, panel * share..(panel + 1) * share);
            let mut column = Column {
                tiles: BAND_ROWS / STRIP_ROWS,
                panel: panels.start.wrapping_add(panel * panels.stride),
                packing_rounds: part.columns,
                other_rounds: self.rounds() - part.columns,
                other_words: words % STEPS,
                strip_gap: (pitch + STEPS - words) * WORD_BYTES,
                from_gap: WORD_BYTES.wrapping_sub(part.columns * part.stride),
                to_gap: (pitch - part.columns) * WORD_BYTES,
            };
            ahead.fetch(LINES_PER_PANEL);
            // SAFETY: the caller's promises cover every load and store, and prefetches cannot fault.
            unsafe {
                asm!(
                    "2:",
                    r".irp row, 0, 1, 2, 3, 4, 5",
                    r"  vxorps xmm\row, xmm\row, xmm\row",
                    r"  vxorps xmm1\row, xmm1\row, xmm1\row",
                    r".endr",
                    "mov {panel}, [{column} + {first_word}]",

                    "mov {count}, [{column} + {packing_rounds}]",
                    "test {count}, {count}",
                    "jz 4f",
                    ".p2align 5",
                    "3:",
                    // Vector stores would hold up the products.
                    r".irp place, 0, 8, 16",
                    r"  mov {spare}, [{from} + \place]",
                    r"  mov [{to} + \place], {spare}",
                    r".endr",
                    // The end of the next strip's word.
                    "prefetcht1 [{from} + 44]",
                    "add {from}, {from_stride}",
                    "add {to}, 24",
                    add_products!(4: 0, 1, 2, 3),
                    "dec {count}",
                    "jnz 3b",
                    "4:",

                    // Not earlier, where they would compete with the packing.
                    "mov {spare}, {out}",
                    ".rept 6",
                    "  prefetchw [{spare}]",
                    "  add {spare}, {out_stride}",
                    ".endr",
                    "add {count}, [{column} + {other_rounds}]",
                    "jz 6f",
                    ".p2align 5",
                    "5:",
                    add_products!(4: 0, 1, 2, 3),
                    "dec {count}",
                    "jnz 5b",
                    "6:",

                    "add {count}, [{column} + {other_words}]",
                    "jz 8f",
                    "7:",
                    add_products!(1: 0),
                    "dec {count}",
                    "jnz 7b",
                    "8:",

                    // The rows end one after another, as in `sum_plain`.
                    r".irp row, 0, 1, 2, 3, 4, 5",
                    r"  .irp word, 0, 1, 2, 3",
                    r"    vbroadcastss ymm8, dword ptr [{strip} + 24 * \word + 4 * \row]",
                    r"    vfmadd231ps ymm\row, ymm8, [{panel} + 64 * \word]",
                    r"    vfmadd231ps ymm1\row, ymm8, [{panel} + 64 * \word + 32]",
                    r"  .endr",
                    r"  vaddps ymm\row, ymm\row, [{addend}]",
                    r"  vaddps ymm1\row, ymm1\row, [{addend} + 32]",
                    r"  vmovups [{out}], ymm\row",
                    r"  vmovups [{out} + 32], ymm1\row",
                    r"  add {addend}, {addend_stride}",
                    r"  add {out}, {out_stride}",
                    r".endr",
                    "add {strip}, [{column} + {strip_gap}]",
                    "add {from}, [{column} + {from_gap}]",
                    "add {to}, [{column} + {to_gap}]",
                    "dec qword ptr [{column} + {tiles}]",
                    "jnz 2b",
                    column = in(reg) &raw mut column,
                    tiles = const offset_of!(Column, tiles),
                    first_word = const offset_of!(Column, panel),
                    packing_rounds = const offset_of!(Column, packing_rounds),
                    other_rounds = const offset_of!(Column, other_rounds),
                    other_words = const offset_of!(Column, other_words),
                    strip_gap = const offset_of!(Column, strip_gap),
                    from_gap = const offset_of!(Column, from_gap),
                    to_gap = const offset_of!(Column, to_gap),
                    strip = inout(reg) self.strips.start => _,
                    out = inout(reg) out.at(0, panel * WIDTH) => _,
                    out_stride = in(reg) out.stride,
                    addend = inout(reg) addend.at(0, panel * WIDTH) => _,
                    addend_stride = in(reg) addend.stride,
                    from = inout(reg) part.run(0) => _,
                    from_stride = in(reg) part.stride,
                    to = inout(reg) room.wrapping_add(panel * share * STRIP_ROWS) => _,
                    panel = out(reg) _,
                    count = out(reg) _,
                    spare = out(reg) _,
                    out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _, out("ymm4") _,
                    out("ymm5") _, out("ymm6") _, out("ymm7") _, out("ymm8") _, out("ymm10") _,
                    out("ymm11") _, out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
                    options(nostack),
                );
            }
        }
    }
}
