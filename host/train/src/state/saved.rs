//! The tensors that each trained parameter has.

use std::ops::Range;

use candle_core::DType;
use recipec_plan::optimizer_state::{Form, StateTensor};
use recipec_plan::parameters::ParameterSpec;
use recipec_weights::tensor_file::Entry;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Saved {
    Weight,
    State(StateTensor),
}

impl Saved {
    pub fn form(self) -> Form {
        match self {
            Self::Weight => Form::Numbers,
            Self::State(tensor) => tensor.form,
        }
    }

    pub(super) fn dtype(self) -> DType {
        if self.form() == Form::Bytes { DType::U32 } else { DType::F32 }
    }

    /// Where it has what belongs to these numbers of a buffer.
    pub(super) fn range_of(self, numbers: &Range<usize>) -> Range<usize> {
        let size = self.form().numbers_per_word();
        numbers.start / size..numbers.end.div_ceil(size)
    }

    /// As a checkpoint has it.
    pub fn entry(self, spec: &ParameterSpec) -> Entry {
        let name = match self {
            Self::Weight => spec.name.clone(),
            Self::State(tensor) => format!("{}.{}", spec.name, tensor.name),
        };
        let words = self.form().words(spec) as usize;
        match self.form() {
            Form::Numbers => Entry::of_numbers(name, spec.shape.clone()),
            Form::Bytes => Entry::of_words(name, words),
            Form::Scales => Entry::of_numbers(name, vec![words]),
        }
    }
}
