//! The weights, gradients and optimizer state that one rank holds.

mod bucket;
mod layout;
mod room;
mod saved;
mod traffic;
mod update;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Error, Tensor};
use recipec_model::{Host, Visit, Weights};
use recipec_ops::{Collective, Op, Parameter, is_out_of_memory};
use recipec_plan::optimizer_state::{Form, Rule};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Model, Optimizer, Shard};
use recipec_plan::{Result, lower};

use self::bucket::{Bucket, Buffers, Sharding, part};
use self::layout::{Layout, layouts};
use self::room::StateRoom;
pub(crate) use self::saved::Saved;
pub(crate) use self::traffic::Pass;
use self::traffic::{SLOTS, Traffic};
use crate::compact::{compacted, takes_compact_weights};
use crate::compute::compute;
use crate::engine::Engine;

/// Gives a whole tensor on the CPU, in f32 or in words, or `None` for zeros.
pub(crate) type Source<'a> = dyn Fn(&ParameterSpec, Saved) -> Result<Option<Tensor>> + 'a;

pub(crate) struct State {
    pub engine: Engine,
    buckets: Vec<Bucket>,
    /// By name, what is in no bucket: buffers, which stay on the host, and what may be compact.
    apart: HashMap<String, Tensor>,
    traffic: Mutex<Traffic>,
}

impl State {
    pub fn new(
        engine: Engine,
        model: &Model,
        optimizer: &Optimizer,
        source: &Source,
    ) -> Result<Self> {
        let specs = lower(model).parameters;
        let may_be_compact = |spec: &ParameterSpec| {
            let is_streamed = engine.execution.shard == Shard::Full && spec.block.is_some();
            takes_compact_weights(&engine.backend)
                && spec.is_plain_matrix()
                && !spec.is_saved(model)
                && !is_streamed
        };
        let (lone, bucketed): (Vec<_>, Vec<_>) =
            specs.iter().cloned().partition(|spec| spec.is_buffer || may_be_compact(spec));
        let buckets = compute(|| {
            Self::allocate(&engine, layouts(&bucketed, optimizer, engine.execution.ranks))
        })?;
        buckets.iter().try_for_each(|bucket| bucket.fill(&engine, source))?;
        let mut apart = HashMap::new();
        for spec in lone {
            let Some(value) = source(&spec, Saved::Weight)? else { continue };
            apart.insert(
                spec.name,
                if spec.is_buffer { value } else { compacted(&engine.backend, value)? },
            );
            engine.team.progress();
        }
        let traffic = Mutex::new(Traffic::new(&buckets, &specs));
        Ok(Self { engine, buckets, apart, traffic })
    }

    fn allocate(engine: &Engine, layouts: Vec<Layout>) -> candle_core::Result<Vec<Bucket>> {
        let slot_of = |layout: &Layout| {
            let is_streamed = Sharding::of(layout, engine.execution.shard) == Sharding::Streamed;
            layout.block.filter(|_| is_streamed).map(|block| (block % SLOTS, layout.kind))
        };
        let mut slots = HashMap::new();
        for slot in layouts.iter().filter_map(slot_of) {
            let users = layouts.iter().filter(|layout| slot_of(layout) == Some(slot));
            let len = users.map(|layout| layout.len).max().unwrap_or(0);
            if let Entry::Vacant(vacant) = slots.entry(slot) {
                vacant.insert(Buffers::new(&engine.backend, len, slot.1)?);
            }
        }
        let needs = layouts.iter().flat_map(|layout| Bucket::state_lengths(engine, layout));
        let mut room = StateRoom::new(engine.backend.device(), &Vec::from_iter(needs))?;
        let bucket = |layout| {
            let slot = slot_of(&layout).map(|slot| &slots[&slot]);
            Bucket::new(engine, layout, slot, &mut room)
        };
        layouts.into_iter().map(bucket).collect()
    }

    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Views for the network. Those of a streamed block hold its numbers only during a visit.
    pub fn weights(&self, model: &Model) -> candle_core::Result<Weights> {
        let mut views: HashMap<_, _> = (self.apart.iter())
            .map(|(name, value)| (name, Parameter { value: value.clone(), grad: None }))
            .collect();
        for bucket in &self.buckets {
            for (spec, member) in &bucket.layout.members {
                views.insert(&spec.name, bucket.parameter(spec, member)?);
            }
        }
        let view =
            |spec: &ParameterSpec| views.remove(&spec.name).ok_or_else(|| Error::msg("no bucket"));
        Ok(Weights::new(model, view)?.computing_in(self.engine.backend.dtype()))
    }

    /// Runs `work`, which goes through the network at most once. All ranks must make the same passes.
    ///
    /// The inner error is that `work` ran out of memory. The ranks are then still in step.
    pub fn pass<T>(
        &self,
        pass: Pass,
        work: impl FnOnce() -> candle_core::Result<T>,
    ) -> candle_core::Result<candle_core::Result<T>> {
        self.traffic().begin_pass(&self.engine, &self.buckets, pass)?;
        match work() {
            Err(error) if !is_out_of_memory(&error) => Err(error),
            result => self.traffic().end_pass(&self.engine, &self.buckets).map(|()| result),
        }
    }

    /// Whether a pass needs the other ranks.
    pub fn is_streamed(&self) -> bool {
        self.buckets.iter().any(|bucket| bucket.sharding == Sharding::Streamed)
    }

    pub fn optimizer_state(&self) -> impl Iterator<Item = Saved> {
        let is_used = |rule: &Rule| {
            self.buckets.iter().any(|bucket| bucket.layout.kind.rule() == Some(*rule))
        };
        Rule::ALL.into_iter().filter(is_used).flat_map(Rule::state).map(Saved::State)
    }

    /// The parameters that have such a tensor, in the order of `gathered`.
    pub fn owners(&self, saved: Saved) -> impl Iterator<Item = &ParameterSpec> {
        let buckets = self
            .buckets
            .iter()
            .filter(move |bucket| bucket.saved.iter().any(|(kind, _)| *kind == saved));
        buckets.flat_map(|bucket| &bucket.layout.members).map(|(spec, _)| spec)
    }

    /// One whole tensor for each of those, on the first rank. Every rank must go through
    /// all of them. Only one bucket is whole at a time.
    pub fn gathered(&self, saved: Saved) -> impl Iterator<Item = Result<Tensor>> {
        self.buckets.iter().flat_map(move |bucket| {
            let tensors = compute(|| self.gather(bucket, saved));
            let (tensors, failure) = tensors
                .map_or_else(|failure| (Vec::new(), Some(failure)), |tensors| (tensors, None));
            tensors.into_iter().map(Ok).chain(failure.map(Err))
        })
    }

    /// Between steps the gradient is not needed, so saving takes hardly more of the device's memory.
    fn gather(&self, bucket: &Bucket, saved: Saved) -> candle_core::Result<Vec<Tensor>> {
        let own = bucket.saved.iter().find(|(kind, _)| *kind == saved);
        let (Some((_, own)), Some(grad)) = (own, &bucket.whole.grad) else { return Ok(Vec::new()) };
        let engine = &self.engine;
        self.traffic().await_all_weights(engine)?;
        let whole = if bucket.sharding == Sharding::Replicated {
            engine.team.is_first().then(|| own.to_device(&Device::Cpu)).transpose()?
        } else {
            let kernels = engine.backend.kernels(Op::Copy);
            let room = match saved.form() {
                Form::Numbers => grad.clone(),
                Form::Bytes | Form::Scales => Tensor::zeros(
                    saved.range_of(&(0..bucket.layout.len)).len(),
                    own.dtype(),
                    own.device(),
                )?,
            };
            kernels.set_rows(&room, saved.range_of(&bucket.range).start, own)?;
            engine.wait(engine.start(Collective::AllGather, &room)?)?;
            let copy = || match room.dtype() {
                DType::U32 => Tensor::new(room.to_vec1::<u32>()?, &Device::Cpu),
                _ => Tensor::new(room.to_vec1::<f32>()?, &Device::Cpu),
            };
            let whole = engine.team.is_first().then(copy).transpose()?;
            kernels.zero(&room).map(|()| whole)?
        };
        engine.team.progress();
        let Some(whole) = whole else { return Ok(Vec::new()) };
        bucket
            .layout
            .members
            .iter()
            .map(|(_, member)| part(&whole, &saved.range_of(member)))
            .collect()
    }
}

impl Host for State {
    fn prepare(&self, visit: Visit) -> candle_core::Result<()> {
        self.traffic().advance_to(&self.engine, &self.buckets, visit)
    }
}
