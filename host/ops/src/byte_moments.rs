//! AdamW's moments in a byte each. `gpu/kernels/optimizer.cu` computes the same.
//!
//! A block keeps its largest moment in f32. A first moment's code is the square root of its share
//! of that, and a second moment's the fourth root, so both span the same gradients. Codes are rounded
//! at random: a moment changes by less than a code in most steps, and would otherwise never move.

use recipec_plan::optimizer_state::BLOCK;
use recipec_plan::random::Key;

use crate::AdamStep;

const FIRST_LEVELS: f32 = 127.0;
const SECOND_LEVELS: f32 = 255.0;

#[inline(always)]
pub(crate) fn moments(codes: [u8; 2], scales: [f32; 2]) -> [f32; 2] {
    let first = f32::from(codes[0].cast_signed()) / FIRST_LEVELS;
    let second = f32::from(codes[1]) / SECOND_LEVELS;
    [first * first.abs() * scales[0], (second * second) * (second * second) * scales[1]]
}

/// What the step's rounding is drawn from.
pub(crate) fn rounding_key(step: &AdamStep) -> u32 {
    Key::new(step.step).bits() as u32
}

#[inline(always)]
fn draws(key: u32, place: usize) -> [f32; 2] {
    let mut hash = (place as u32).wrapping_add(key);
    hash = (hash ^ (hash >> 16)).wrapping_mul(0x7feb_352d);
    hash = (hash ^ (hash >> 15)).wrapping_mul(0x846c_a68b);
    hash ^= hash >> 16;
    [(hash & 0xffff) as f32 / 65536.0, (hash >> 16) as f32 / 65536.0]
}

/// One block's numbers, of which the last block of a tensor has fewer.
pub(crate) struct Block<'a> {
    pub weight: &'a mut [f32],
    pub grad: &'a mut [f32],
    pub codes: [&'a mut [u32]; 2],
    pub scales: [&'a mut f32; 2],
    /// The place of the first in its tensor.
    pub start: usize,
}

impl Block<'_> {
    /// The weights move by the new moments before those are rounded.
    #[inline(always)]
    pub fn update(self, factors: [f32; 9], key: u32) {
        let [clip, beta1, rest1, beta2, rest2, decay, step_size, unbias, eps] = factors;
        let mut bytes = [[0; BLOCK]; 2];
        for (bytes, words) in bytes.iter_mut().zip(&self.codes) {
            bytes
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(&**words)
                .for_each(|(four, word)| *four = word.to_le_bytes());
        }

        let (mut firsts, mut seconds) = ([0.0; BLOCK], [0.0; BLOCK]);
        let scales = [*self.scales[0], *self.scales[1]];
        for (place, (weight, grad)) in (0..BLOCK).zip(self.weight.iter_mut().zip(self.grad)) {
            let [first, second] = moments([bytes[0][place], bytes[1][place]], scales);
            let clipped = std::mem::take(grad) * clip;
            firsts[place] = beta1 * first + rest1 * clipped;
            seconds[place] = beta2 * second + rest2 * clipped * clipped;
            *weight = *weight * decay
                - step_size * firsts[place] / (seconds[place].sqrt() * unbias + eps);
        }

        let scales = [largest(&firsts), largest(&seconds)];
        let inverses = scales.map(|scale| if scale > 0.0 { scale.recip() } else { 0.0 });
        for place in 0..BLOCK {
            let draws = draws(key, self.start + place);
            let first = (firsts[place].abs() * inverses[0]).sqrt() * FIRST_LEVELS;
            let first = (first + draws[0]).floor().min(FIRST_LEVELS).copysign(firsts[place]);
            let second = (seconds[place] * inverses[1]).sqrt().sqrt() * SECOND_LEVELS;
            // A second moment of zero beside a first that is not would make a huge step.
            let least = if second > 0.0 { 1.0 } else { 0.0 };
            let second = (second + draws[1]).floor().min(SECOND_LEVELS).max(least);
            [bytes[0][place], bytes[1][place]] = [byte_of(first), byte_of(second)];
        }
        for (bytes, words) in bytes.iter().zip(self.codes) {
            words
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(word, four)| *word = u32::from_le_bytes(*four));
        }
        self.scales.into_iter().zip(scales).for_each(|(stored, scale)| *stored = scale);
    }
}

/// Of a whole number, modulo 256. A cast would check its range, and not vectorise.
#[inline(always)]
fn byte_of(whole: f32) -> u8 {
    (whole + 1.5 * (1 << 23) as f32).to_bits() as u8
}

/// The largest size. Subnormal ones count as zero: they are slow, and have no inverse.
#[inline(always)]
fn largest(numbers: &[f32; BLOCK]) -> f32 {
    let size = f32::from_bits(numbers.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
    if size < f32::MIN_POSITIVE { 0.0 } else { size }
}

/// Cuts a tensor's numbers, from `start` on, into blocks.
pub(crate) fn blocks<'a>(
    [weight, grad, first_scales, second_scales]: [&'a mut [f32]; 4],
    [first_codes, second_codes]: [&'a mut [u32]; 2],
    start: usize,
) -> impl Iterator<Item = Block<'a>> {
    let numbers = weight.chunks_mut(BLOCK).zip(grad.chunks_mut(BLOCK));
    let codes = first_codes.chunks_mut(BLOCK / 4).zip(second_codes.chunks_mut(BLOCK / 4));
    let scales = first_scales.iter_mut().zip(second_scales);
    numbers.zip(codes).zip(scales).enumerate().map(
        move |(number, (((weight, grad), codes), scales))| Block {
            weight,
            grad,
            codes: codes.into(),
            scales: scales.into(),
            start: start + number * BLOCK,
        },
    )
}
