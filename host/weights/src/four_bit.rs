//! Matrices in 4-bit NormalFloat, with the blocks, the codes and the rounding of bitsandbytes.

use std::ops::Range;
use std::sync::LazyLock;

use rayon::prelude::*;
use recipec_plan::nf4::{BLOCK, Layout, NESTED_BLOCK, Scales, VALUES};

/// Quantiles of the normal distribution, from the QLoRA paper.
const NORMAL_FLOAT: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The code of the scales: 64 even steps in the first decade below 1, and half as many in each
/// further one. Its last bits are those of PyTorch's `linspace`.
static DYNAMIC_CODE: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut code = vec![0.0, 1.0];
    for decade in 0..7 {
        let steps: u32 = 1 << decade;
        let step = (1.0 - 0.1) / steps as f32;
        let edge = |number: u32| match number < steps.div_ceil(2) {
            true => step.mul_add(number as f32, 0.1),
            false => (-step).mul_add((steps - number) as f32, 1.0),
        };
        let size = 10_f64.powi(decade - 6) as f32;
        let middles = (0..steps).map(|number| size * ((edge(number) + edge(number + 1)) / 2.0));
        code.extend(middles.flat_map(|middle| [middle, -middle]));
    }
    code.sort_by(f32::total_cmp);
    code
});

pub struct FourBitMatrix {
    pub layout: Layout,
    pub words: Vec<u32>,
}

/// A matrix's scales, as bitsandbytes stores them.
pub(crate) enum StoredScales<'a> {
    Plain(&'a [f32]),
    Nested { bytes: &'a [u8], offset: f32, table: &'a [f32], scales: &'a [f32] },
}

fn boundaries(code: &[f32]) -> Vec<f32> {
    code.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect()
}

/// Fills `codes` with the nearest to each number of a block of `size`, and returns its scale.
fn encode(numbers: &[f32], size: usize, boundaries: &[f32], codes: &mut [u8]) -> f32 {
    let scale = numbers.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
    let divisor = scale.max(1e-38);
    let mut shares = [0.0; NESTED_BLOCK];
    for (share, x) in shares.iter_mut().zip(numbers) {
        *share = if numbers.len() == size { x * divisor.recip() } else { x / divisor };
    }
    for boundary in boundaries {
        codes.iter_mut().zip(&shares).for_each(|(code, share)| *code += u8::from(share > boundary));
    }
    // `max` passes over a NaN, which must not be hidden.
    if numbers.iter().any(|x| x.is_nan()) { f32::NAN } else { scale }
}

fn pack(words: &mut [u32], bytes: &[u8]) {
    for (word, bytes) in words.iter_mut().zip(bytes.chunks(4)) {
        *word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    }
}

fn copy_bits<'a>(words: &mut [u32], numbers: impl IntoIterator<Item = &'a f32>) {
    words.iter_mut().zip(numbers).for_each(|(word, number)| *word = number.to_bits());
}

impl FourBitMatrix {
    pub(crate) fn of_parts(
        shape: [usize; 2],
        values: &[f32],
        codes: &[u8],
        scales: StoredScales,
    ) -> Self {
        let kind = if let StoredScales::Plain(_) = scales { Scales::Plain } else { Scales::Nested };
        let layout = Layout { shape, scales: kind };
        let mut words = vec![0; layout.words()];
        copy_bits(&mut words[VALUES], values);
        pack(&mut words[layout.codes()], codes);
        match scales {
            StoredScales::Plain(scales) => copy_bits(&mut words[layout.scale_words()], scales),
            StoredScales::Nested { bytes, offset, table, scales } => {
                pack(&mut words[layout.scale_words()], bytes);
                copy_bits(
                    &mut words[layout.nested()],
                    [&offset].into_iter().chain(table).chain(scales),
                );
            }
        }
        Self { layout, words }
    }

    /// With doubly quantized scales.
    pub fn quantize(numbers: &[f32], shape: [usize; 2]) -> Self {
        let edges = boundaries(&NORMAL_FLOAT);
        let mut codes = vec![0; numbers.len().next_multiple_of(BLOCK) / 2];
        let of_block = |(numbers, bytes): (&[f32], &mut [u8])| {
            let mut codes = [0; BLOCK];
            let scale = encode(numbers, BLOCK, &edges, &mut codes);
            bytes
                .iter_mut()
                .zip(codes.chunks(2))
                .for_each(|(byte, pair)| *byte = pair[0] << 4 | pair[1]);
            scale
        };
        let blocks = numbers.par_chunks(BLOCK).zip(codes.par_chunks_mut(BLOCK / 2));
        let mut sizes: Vec<_> = blocks.map(of_block).collect();

        let offset =
            (sizes.iter().copied().map(f64::from).sum::<f64>() / sizes.len() as f64) as f32;
        sizes.iter_mut().for_each(|size| *size -= offset);
        let (edges, mut bytes) = (boundaries(&DYNAMIC_CODE), vec![0; sizes.len()]);
        let nested = sizes.par_chunks(NESTED_BLOCK).zip(bytes.par_chunks_mut(NESTED_BLOCK));
        let scales: Vec<_> =
            nested.map(|(sizes, bytes)| encode(sizes, NESTED_BLOCK, &edges, bytes)).collect();
        let scales =
            StoredScales::Nested { bytes: &bytes, offset, table: &DYNAMIC_CODE, scales: &scales };
        Self::of_parts(shape, &NORMAL_FLOAT, &codes, scales)
    }

    pub fn decode(&self) -> Vec<f32> {
        let mut numbers = vec![0.0; self.layout.numbers()];
        self.layout.decode(&self.words, 0, &mut numbers);
        numbers
    }

    /// The matrix of these runs of its numbers, which are whole blocks. Its scales are plain.
    pub(crate) fn part(&self, runs: &[Range<usize>], shape: [usize; 2]) -> Vec<u32> {
        let blocks = || runs.iter().flat_map(|run| run.start / BLOCK..run.end.div_ceil(BLOCK));
        let codes = self.words[self.layout.codes()].as_chunks::<{ BLOCK / 8 }>().0;
        let mut words = self.words[VALUES].to_vec();
        words.extend(blocks().flat_map(|block| codes[block]));
        words.extend(blocks().map(|block| self.layout.scale(&self.words, block).to_bits()));
        words.resize(Layout { shape, scales: Scales::Plain }.words(), 0);
        words
    }
}
