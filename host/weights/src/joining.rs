//! From parameters to the stored tensor that holds them, and back.

use std::ops::Range;

use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::tensor_map::Mapping;

/// The numbers of a stored tensor, from those that `numbers_of` gives for each parameter.
pub fn lay_out(
    mapping: &Mapping,
    numbers_of: impl Fn(&ParameterSpec) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    if let ([only], false) = (&mapping.parameters[..], mapping.transposed) {
        return numbers_of(only);
    }
    let mut numbers = Vec::new();
    for matrix in mapping.matrices() {
        let parts = matrix.iter().map(|spec| numbers_of(spec)).collect::<Result<Vec<_>>>()?;
        let joined = join_rows(&parts, mapping.runs);
        numbers.extend(if mapping.transposed {
            transposed(&joined, matrix[0].shape[1])
        } else {
            joined
        });
    }
    Ok(numbers)
}

/// Cuts each matrix into `runs` of rows, and lets them take turns.
pub fn join_rows(parts: &[Vec<f32>], runs: usize) -> Vec<f32> {
    let mut joined = Vec::with_capacity(parts.iter().map(Vec::len).sum());
    for run in 0..runs {
        for part in parts {
            let length = part.len() / runs;
            joined.extend_from_slice(&part[run * length..][..length]);
        }
    }
    joined
}

/// Undoes [`join_rows`] for the part that would have these `numbers` in a single run.
pub(crate) fn part_of(joined: &[f32], runs: usize, numbers: &Range<usize>) -> Vec<f32> {
    let within = numbers.start / runs..numbers.end / runs;
    joined.chunks(joined.len() / runs).flat_map(|run| &run[within.clone()]).copied().collect()
}

/// Of a matrix with rows of `width`.
pub(crate) fn transposed(numbers: &[f32], width: usize) -> Vec<f32> {
    let mut turned = vec![0.0; numbers.len()];
    transpose::transpose(numbers, &mut turned, width, numbers.len() / width);
    turned
}
