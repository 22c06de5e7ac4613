//! One rank's tensors for one flat buffer of parameters.

use std::ops::Range;

use candle_core::{DType, Tensor};
use recipec_ops::{Backend, Op, Parameter, release};
use recipec_plan::Result;
use recipec_plan::estimate::LEAST_TRANSIENT_GRADIENT;
use recipec_plan::optimizer_state::Rule;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Shard;

use super::Source;
use super::layout::{Kind, Layout, overlap};
use super::room::StateRoom;
use super::saved::Saved;
use crate::compute::compute;
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharding {
    /// Every rank has all of it.
    Replicated,
    /// A rank has all weights and gradients, and its own part of the optimizer's state.
    Split,
    /// A rank has its own part of everything. The whole passes through a slot when it is needed.
    Streamed,
}

impl Sharding {
    pub fn of(layout: &Layout, shard: Shard) -> Self {
        match shard {
            Shard::Full if layout.block.is_some() => Self::Streamed,
            Shard::Full | Shard::Optimizer if layout.is_trained() => Self::Split,
            _ => Self::Replicated,
        }
    }
}

/// Whole weights, and their gradient if they are trained.
pub(super) struct Buffers {
    pub weights: Tensor,
    pub grad: Option<Tensor>,
}

impl Buffers {
    pub fn new(backend: &Backend, len: usize, kind: Kind) -> candle_core::Result<Self> {
        let zeros = |dtype| Tensor::zeros(len, dtype, backend.device());
        Ok(Self {
            weights: zeros(if kind == Kind::Quantized { DType::U32 } else { backend.dtype() })?,
            grad: kind.rule().map(|_| zeros(DType::F32)).transpose()?,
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
    pub sharding: Sharding,
    /// The numbers that this rank keeps, and updates.
    pub range: Range<usize>,
    /// What the network computes with.
    pub whole: Buffers,
    /// A part of `whole`, unless that is a slot.
    pub own: Buffers,
    /// If it is trained, the f32 weights and then the optimizer's state, over `range`.
    pub saved: Vec<(Saved, Tensor)>,
}

impl Bucket {
    /// All zeros. `slot` is given for a streamed bucket.
    pub fn new(
        engine: &Engine,
        layout: Layout,
        slot: Option<&Buffers>,
        room: &mut StateRoom,
    ) -> candle_core::Result<Self> {
        let backend = &engine.backend;
        let sharding = Sharding::of(&layout, engine.execution.shard);
        let range = Self::range_of(engine, &layout);
        let (own, whole) = match slot {
            Some(slot) => {
                (Buffers::new(backend, range.len(), layout.kind)?, slot.part(&(0..layout.len))?)
            }
            None => {
                let whole = Buffers::new(backend, layout.len, layout.kind)?;
                (whole.part(&range)?, whole)
            }
        };
        let zeros = || Tensor::zeros(range.len(), DType::F32, backend.device());
        let is_f32 = backend.dtype() == DType::F32;
        let mut saved = Vec::new();
        if layout.is_trained() {
            saved.push((Saved::Weight, if is_f32 { own.weights.clone() } else { zeros()? }));
        }
        for (state, len) in Self::state_lengths(engine, &layout) {
            saved.push((state, room.take(state, len)?));
        }
        let bucket = Self { layout, sharding, range, whole, own, saved };
        bucket.transient_gradient(engine).map_or(Ok(()), release)?;
        Ok(bucket)
    }

    fn range_of(engine: &Engine, layout: &Layout) -> Range<usize> {
        match Sharding::of(layout, engine.execution.shard) {
            Sharding::Replicated => 0..layout.len,
            Sharding::Split | Sharding::Streamed => engine.team.share_of(layout.len),
        }
    }

    /// This rank's, of each tensor of the optimizer's state.
    pub fn state_lengths(engine: &Engine, layout: &Layout) -> Vec<(Saved, usize)> {
        let range = Self::range_of(engine, layout);
        let state = layout.kind.rule().into_iter().flat_map(Rule::state).map(Saved::State);
        state.map(|saved| (saved, saved.range_of(&range).len())).collect()
    }

    /// A block's gradient exists only from its backward pass to the update, so that it can take
    /// the room that the activations leave. On a GPU, a shortage would then strike between blocks.
    pub fn transient_gradient(&self, engine: &Engine) -> Option<&Tensor> {
        let is_local = engine.backend.device().is_cpu() && self.sharding == Sharding::Replicated;
        let is_large = self.layout.len as u64 >= LEAST_TRANSIENT_GRADIENT;
        self.whole.grad.as_ref().filter(|_| is_local && is_large && self.layout.block.is_some())
    }

    /// Takes this rank's share from `source`, which is asked for one tensor at a time.
    pub fn fill(&self, engine: &Engine, source: &Source) -> Result<()> {
        let everything = 0..self.layout.len;
        let mut targets = vec![match self.sharding {
            Sharding::Streamed => (Saved::Weight, &self.own.weights, &self.range),
            _ => (Saved::Weight, &self.whole.weights, &everything),
        }];
        let optimizer = self.saved.iter().map(|(saved, tensor)| (*saved, tensor));
        let is_separate = |saved| saved != Saved::Weight || self.own.weights.dtype() != DType::F32;
        targets.extend(
            optimizer
                .filter(|(saved, _)| is_separate(*saved))
                .map(|(saved, tensor)| (saved, tensor, &self.range)),
        );

        for (spec, member) in &self.layout.members {
            for targets in targets.chunk_by(|a, b| a.0 == b.0) {
                // The first target of each kind holds all that the others do.
                let (saved, _, widest) = targets[0];
                if overlap(member, widest).is_none() {
                    continue;
                }
                let Some(value) = source(spec, saved)? else { continue };
                for (_, target, range) in targets {
                    let Some(both) = overlap(member, range) else { continue };
                    let [both, member, range] = [&both, member, range].map(|it| saved.range_of(it));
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
        let Buffers { weights, grad } = self.whole.part(member)?;
        let shaped =
            |flat: Tensor| if spec.nf4.is_some() { Ok(flat) } else { flat.reshape(&*spec.shape) };
        Ok(Parameter { value: shaped(weights)?, grad: grad.map(shaped).transpose()? })
    }
}
