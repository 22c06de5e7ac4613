//! Where a parameter lies in its stored tensor.

use std::ops::Range;

use recipec_plan::nf4::BLOCK;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::tensor_map::Mapping;

use crate::listing::stored_rows;

pub(crate) struct Place {
    pub tensor: String,
    pub shape: Vec<usize>,
    /// The numbers of the matrix that holds it, which in a stack is one of several.
    pub matrix: Range<usize>,
    /// Its own within that, were it neither transposed nor interleaved.
    pub own: Range<usize>,
    pub is_transposed: bool,
    pub runs: usize,
}

pub(crate) fn places(mapping: &Mapping) -> Vec<(String, Place)> {
    let size = |spec: &ParameterSpec| stored_rows(spec) * spec.shape[1..].iter().product::<usize>();
    let mut places = Vec::new();
    for (number, parameters) in mapping.matrices().enumerate() {
        let matrix_size: usize = parameters.iter().map(|spec| size(spec)).sum();
        let mut start = 0;
        for spec in parameters {
            let place = Place {
                tensor: mapping.name.clone(),
                shape: mapping.shape(stored_rows),
                matrix: number * matrix_size..(number + 1) * matrix_size,
                own: start..start + size(spec),
                is_transposed: mapping.transposed,
                runs: mapping.runs,
            };
            start = place.own.end;
            places.push((spec.name.clone(), place));
        }
    }
    places
}

impl Place {
    /// Its runs of the matrix's numbers, once that is no longer transposed.
    pub fn pieces(&self) -> Vec<Range<usize>> {
        let starts =
            (0..self.runs).map(|run| (run * self.matrix.len() + self.own.start) / self.runs);
        starts.map(|start| start..start + self.own.len() / self.runs).collect()
    }

    pub fn is_whole_matrix(&self) -> bool {
        self.own.len() == self.matrix.len()
    }

    pub fn has_whole_blocks(&self) -> bool {
        self.pieces()
            .iter()
            .all(|piece| piece.start.is_multiple_of(BLOCK) && piece.end.is_multiple_of(BLOCK))
    }
}
