//! What an optimizer keeps between steps. Sharding, checkpoints and the estimates all follow it.

use crate::parameters::ParameterSpec;
use crate::schema::{Optimizer, OptimizerKind};

/// The numbers whose bytes share a scale, counted from their tensor's start.
pub const BLOCK: usize = 256;

/// How one parameter is updated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    AdamW,
    AdamW8bit,
    Muon,
}

/// A tensor that a trained parameter has. It starts as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateTensor {
    pub name: &'static str,
    pub form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// In f32, in the parameter's shape.
    Numbers,
    /// A byte for each number.
    Bytes,
    /// An f32 for each block.
    Scales,
}

impl Form {
    /// How many of the parameter's numbers 32 bits stand for.
    pub fn numbers_per_word(self) -> usize {
        match self {
            Self::Numbers => 1,
            Self::Bytes => 4,
            Self::Scales => BLOCK,
        }
    }

    pub fn words(self, spec: &ParameterSpec) -> u64 {
        spec.elements().div_ceil(self.numbers_per_word() as u64)
    }
}

impl Rule {
    pub const ALL: [Self; 3] = [Self::AdamW, Self::AdamW8bit, Self::Muon];

    /// `None` for what is not trained.
    pub fn of(optimizer: &Optimizer, spec: &ParameterSpec) -> Option<Self> {
        spec.is_trained.then_some(match optimizer.kind {
            OptimizerKind::Muon if spec.is_projection && spec.block.is_some() => Self::Muon,
            OptimizerKind::Adamw | OptimizerKind::Muon => Self::AdamW,
            OptimizerKind::Adamw8bit => Self::AdamW8bit,
        })
    }

    pub fn state(self) -> Vec<StateTensor> {
        let tensors: &[_] = match self {
            Self::AdamW => &[("first_moment", Form::Numbers), ("second_moment", Form::Numbers)],
            Self::AdamW8bit => &[
                ("first_moment_codes", Form::Bytes),
                ("second_moment_codes", Form::Bytes),
                ("first_moment_scales", Form::Scales),
                ("second_moment_scales", Form::Scales),
            ],
            Self::Muon => &[("momentum", Form::Numbers)],
        };
        tensors.iter().map(|&(name, form)| StateTensor { name, form }).collect()
    }
}

/// Of all the state of one parameter.
pub fn bytes(optimizer: &Optimizer, spec: &ParameterSpec) -> u64 {
    let state = Rule::of(optimizer, spec).into_iter().flat_map(Rule::state);
    state.map(|tensor| tensor.form.words(spec).saturating_mul(4)).fold(0, u64::saturating_add)
}
