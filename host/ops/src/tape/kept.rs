//! What a projection keeps of its input. On the CPU, the output of a norm or an activation is
//! computed again in the backward pass, from tensors that the tape holds anyway. That saves a third
//! of the activations' memory for a hundredth of the time. On a GPU it would cost several times more.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings};

use super::{Tape, Var};
use crate::{Backend, Op};

#[derive(Debug)]
pub(super) enum Origin {
    Norm { x: Tensor, scale: Tensor, bias: Option<Tensor>, norm: NormSettings },
    Activation { x: Tensor, factor: Option<Tensor>, kind: ActivationSettings },
}

/// Projections of one input share it, so that it is computed again only once.
#[derive(Debug)]
pub(super) struct Remade {
    origin: Origin,
    value: OnceLock<Tensor>,
}

pub(super) enum Kept {
    Whole(Tensor),
    Remade(Arc<Remade>),
}

impl Tape<'_> {
    pub(super) fn with_origin(&self, x: Var, origin: Origin) -> Var {
        let is_worthwhile = x.needs_gradient() && self.backend.device().is_cpu();
        let remade = is_worthwhile.then(|| Arc::new(Remade { origin, value: OnceLock::new() }));
        Var { remade, ..x }
    }
}

impl Kept {
    pub fn of(x: &Var) -> Self {
        x.remade.clone().map_or_else(|| Self::Whole(x.value.clone()), Self::Remade)
    }

    pub fn into_value(self, backend: &Backend) -> Result<Tensor> {
        let remade = match self {
            Self::Whole(value) => return Ok(value),
            Self::Remade(remade) => remade,
        };
        let value = match (remade.value.get(), &remade.origin) {
            (Some(value), _) => value.clone(),
            (None, Origin::Norm { x, scale, bias, norm }) => {
                backend.kernels(Op::Norm).norm(x, scale, bias.as_ref(), *norm)?
            }
            (None, Origin::Activation { x, factor, kind }) => {
                backend.kernels(Op::Activation).activation(x, factor.as_ref(), *kind)?
            }
        };
        Ok(remade.value.get_or_init(|| value).clone())
    }
}
