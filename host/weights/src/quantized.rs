//! Weights that are stored in FP8 or MXFP4, each with a tensor of scales beside it.

use std::ops::Range;

use crate::tensor_file::power_of_two;

/// The values that share a scale in MXFP4, two to a byte.
pub(crate) const MXFP4_BLOCK: usize = 32;
/// Its highest bit is the sign.
const FP4_SIZES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The rows and columns of a block, if `scales` has one for each block of each matrix in `shape`.
pub(crate) fn fp8_block(
    shape: &[usize],
    scales: &[usize],
    stated: Option<[usize; 2]>,
) -> Option<[usize; 2]> {
    let (stack, &[rows, columns]) = shape.split_last_chunk()?;
    let count = |sizes: &[usize]| sizes.iter().product::<usize>();
    if count(scales) == count(stack) {
        return Some([rows, columns]);
    }
    stated.filter(|[down, across]| {
        scales == [stack, &[rows.div_ceil(*down), columns.div_ceil(*across)]].concat()
    })
}

/// Multiplies the `numbers` of a tensor, from number `first` on, by their blocks' scales.
pub(crate) fn scale_fp8(
    numbers: &mut [f32],
    first: usize,
    shape: &[usize],
    scales: &[f32],
    [down, across]: [usize; 2],
) {
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    for (row, numbers) in (first / columns..).zip(numbers.chunks_mut(columns)) {
        let block_row = row / rows * rows.div_ceil(down) + row % rows / down;
        for (block, scale) in
            numbers.chunks_mut(across).zip(&scales[block_row * columns.div_ceil(across)..])
        {
            block.iter_mut().for_each(|number| *number *= scale);
        }
    }
}

/// The shape of the decoded tensor, if those of its `blocks` and `scales` go together.
pub(crate) fn mxfp4_shape(blocks: &[usize], scales: &[usize]) -> Option<Vec<usize>> {
    let (stack, &[outputs, count]) = scales.split_last_chunk()?;
    (blocks == [scales, &[MXFP4_BLOCK / 2]].concat())
        .then(|| [stack, &[count * MXFP4_BLOCK, outputs]].concat())
}

/// Where the bytes of these `numbers` lie in the blocks, and in the scales.
pub(crate) fn mxfp4_bytes(numbers: &Range<usize>) -> [Range<usize>; 2] {
    [2, MXFP4_BLOCK].map(|per_byte| numbers.start / per_byte..numbers.end / per_byte)
}

pub(crate) fn decode_mxfp4(blocks: &[u8], scales: &[u8]) -> Vec<f32> {
    let mut numbers = Vec::with_capacity(2 * blocks.len());
    for (block, &exponent) in blocks.chunks(MXFP4_BLOCK / 2).zip(scales) {
        let scale = power_of_two(exponent);
        let value = |bits: u8| {
            FP4_SIZES[usize::from(bits & 7)] * if bits & 8 == 0 { scale } else { -scale }
        };
        numbers.extend(block.iter().flat_map(|&byte| [value(byte), value(byte >> 4)]));
    }
    numbers
}
