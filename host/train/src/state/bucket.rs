//! One rank's tensors for one flat buffer of parameters.

use std::ops::Range;

use candle_core::{DType, Tensor};
use recipec_ops::{Backend, Op, Parameter};
use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Shard;

use super::layout::{Layout, overlap};
use super::{Kept, Source};
use crate::compute::compute;
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spread {
    /// Every rank has all of it.
    Replicated,
    /// A rank has all weights and gradients, and its own part of the optimizer's state.
    Split,
    /// A rank has its own part of everything. The whole passes through a slot when it is needed.
    Streamed,
}

impl Spread {
    pub fn of(layout: &Layout, shard: Shard) -> Self {
        match shard {
            Shard::Full if layout.block.is_some() => Self::Streamed,
            Shard::Full | Shard::Optimizer if layout.is_trained => Self::Split,
            _ => Self::Replicated,
        }
    }
}

/// Room for whole weights, and for their gradient if they are trained.
pub(super) struct Room {
    pub weights: Tensor,
    pub grad: Option<Tensor>,
}

impl Room {
    pub fn new(backend: &Backend, len: usize, is_trained: bool) -> candle_core::Result<Self> {
        let zeros = |dtype| Tensor::zeros(len, dtype, backend.device());
        Ok(Self {
            weights: zeros(backend.dtype())?,
            grad: is_trained.then(|| zeros(DType::F32)).transpose()?,
        })
    }

    pub fn part(&self, range: &Range<usize>) -> candle_core::Result<Self> {
        let grad = self.grad.as_ref().map(|grad| part(grad, range)).transpose()?;
        Ok(Self { weights: part(&self.weights, range)?, grad })
    }
}

pub(super) fn part(buffer: &Tensor, range: &Range<usize>) -> candle_core::Result<Tensor> {
    buffer.narrow(0, range.start, range.len())
}

pub(super) struct Bucket {
    pub layout: Layout,
    pub spread: Spread,
    /// The numbers that this rank keeps, and updates.
    pub range: Range<usize>,
    /// What the network computes with.
    pub whole: Room,
    /// A part of `whole`, unless that is a slot.
    pub own: Room,
    /// The f32 weights and both moments over `range`, if it is trained.
    pub optimizer: Option<[Tensor; 3]>,
}

impl Bucket {
    /// All zeros. `slot` is given for a streamed bucket.
    pub fn new(engine: &Engine, layout: Layout, slot: Option<&Room>) -> candle_core::Result<Self> {
        let (backend, spread) = (&engine.backend, Spread::of(&layout, engine.execution.shard));
        let range = match spread {
            Spread::Replicated => 0..layout.len,
            Spread::Split | Spread::Streamed => engine.team.share_of(layout.len),
        };
        let (own, whole) = match slot {
            Some(slot) => {
                (Room::new(backend, range.len(), layout.is_trained)?, slot.part(&(0..layout.len))?)
            }
            None => {
                let whole = Room::new(backend, layout.len, layout.is_trained)?;
                (whole.part(&range)?, whole)
            }
        };
        let zeros = || Tensor::zeros(range.len(), DType::F32, backend.device());
        let is_f32 = backend.dtype() == DType::F32;
        let master = || if is_f32 { Ok(own.weights.clone()) } else { zeros() };
        let optimizer =
            if layout.is_trained { Some([master()?, zeros()?, zeros()?]) } else { None };
        Ok(Self { layout, spread, range, whole, own, optimizer })
    }

    /// Takes this rank's share from `source`, which is asked for one tensor at a time.
    pub fn fill(&self, engine: &Engine, source: &Source) -> Result<()> {
        let everything = 0..self.layout.len;
        let mut targets = vec![match self.spread {
            Spread::Streamed => (Kept::Weight, &self.own.weights, &self.range),
            _ => (Kept::Weight, &self.whole.weights, &everything),
        }];
        let optimizer = Kept::ALL.into_iter().zip(self.optimizer.iter().flatten());
        let is_separate = |kept| kept != Kept::Weight || self.own.weights.dtype() != DType::F32;
        targets.extend(
            optimizer
                .filter(|(kept, _)| is_separate(*kept))
                .map(|(kept, tensor)| (kept, tensor, &self.range)),
        );

        for (spec, member) in &self.layout.members {
            for targets in targets.chunk_by(|a, b| a.0 == b.0) {
                // The first target of each kind holds all that the others do.
                let (kept, _, widest) = targets[0];
                if overlap(member, widest).is_none() {
                    continue;
                }
                let Some(value) = source(spec, kept)? else { continue };
                for (_, target, range) in targets {
                    let Some(both) = overlap(member, range) else { continue };
                    compute(|| {
                        let piece = value.flatten_all()?.narrow(
                            0,
                            both.start - member.start,
                            both.len(),
                        )?;
                        let piece = piece.to_dtype(target.dtype())?.to_device(target.device())?;
                        let kernels = engine.backend.kernels(Op::Copy);
                        kernels.set_rows(target, both.start - range.start, &piece)
                    })?;
                }
                engine.team.progress();
            }
        }
        Ok(())
    }

    pub fn parameter(
        &self,
        spec: &ParameterSpec,
        member: &Range<usize>,
    ) -> candle_core::Result<Parameter> {
        let Room { weights, grad } = self.whole.part(member)?;
        let shaped = |flat: Tensor| flat.reshape(&*spec.shape);
        Ok(Parameter { value: shaped(weights)?, grad: grad.map(shaped).transpose()? })
    }
}
