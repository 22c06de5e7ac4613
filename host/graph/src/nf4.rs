//! Where the parts of a 4-bit matrix lie in its buffer of 32-bit words.

use std::ops::Range;

/// The numbers that share a scale.
pub const BLOCK: usize = 64;
/// The scales that share a scale.
pub const NESTED_BLOCK: usize = 256;
/// What the sixteen codes stand for. It opens the buffer.
pub const VALUES: Range<usize> = 0..16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    /// In f32.
    Plain,
    /// A byte each, which stands for `offset + table[byte] × nested scale`.
    Nested,
}

/// Bytes are packed from a word's low end. A byte holds two codes, the first in its high half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub shape: [usize; 2],
    pub scales: Scales,
}

impl Layout {
    pub fn numbers(self) -> usize {
        self.shape[0] * self.shape[1]
    }

    pub fn blocks(self) -> usize {
        self.numbers().div_ceil(BLOCK)
    }

    /// The last block is whole too.
    pub fn codes(self) -> Range<usize> {
        after(VALUES, self.blocks() * BLOCK / 8)
    }

    pub fn scale_words(self) -> Range<usize> {
        match self.scales {
            Scales::Plain => after(self.codes(), self.blocks()),
            Scales::Nested => after(self.codes(), self.blocks().div_ceil(4)),
        }
    }

    /// The offset, the table of 256, and the nested scales. It is empty beside plain scales.
    pub fn nested(self) -> Range<usize> {
        match self.scales {
            Scales::Plain => after(self.scale_words(), 0),
            Scales::Nested => {
                after(self.scale_words(), 1 + 256 + self.blocks().div_ceil(NESTED_BLOCK))
            }
        }
    }

    pub fn words(self) -> usize {
        self.nested().end
    }

    #[inline(always)]
    pub fn scale(self, words: &[u32], block: usize) -> f32 {
        let own = &words[self.scale_words()];
        if self.scales == Scales::Plain {
            return f32::from_bits(own[block]);
        }
        let nested = |place: usize| f32::from_bits(words[self.nested()][place]);
        let byte = own[block / 4].to_le_bytes()[block % 4];
        nested(1 + usize::from(byte)) * nested(1 + 256 + block / NESTED_BLOCK) + nested(0)
    }

    /// Fills `out` with the numbers from the start of block `first` on.
    #[inline(always)]
    pub fn decode(self, words: &[u32], first: usize, out: &mut [f32]) {
        let values: [f32; 16] = std::array::from_fn(|code| f32::from_bits(words[code]));
        let blocks = words[self.codes()].as_chunks::<{ BLOCK / 8 }>().0;
        for (block, out) in (first..).zip(out.chunks_mut(BLOCK)) {
            let scale = self.scale(words, block);
            let scaled = values.map(|value| value * scale);
            let number = |place: usize| {
                scaled[(blocks[block][place / 8] >> (4 * ((place % 8) ^ 1))) as usize & 15]
            };
            match <&mut [f32; BLOCK]>::try_from(&mut *out) {
                // A length that is known lets the loop unroll.
                Ok(whole) => *whole = std::array::from_fn(number),
                Err(_) => out.iter_mut().enumerate().for_each(|(place, out)| *out = number(place)),
            }
        }
    }
}

fn after(before: Range<usize>, len: usize) -> Range<usize> {
    before.end..before.end + len
}
