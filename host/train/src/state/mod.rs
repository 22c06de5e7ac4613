//! The weights, gradients and optimizer state that one rank holds.

mod bucket;
mod layout;
mod traffic;
mod update;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Error, Tensor};
use recipec_model::{Host, Visit, Weights};
use recipec_ops::{Collective, Op, Parameter, is_out_of_memory};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Model;
use recipec_plan::{Plan, Result, lower, optimizer_state};

use self::bucket::{Bucket, Buffers, Sharding, part};
use self::layout::{Layout, layouts};
pub(crate) use self::traffic::Pass;
use self::traffic::{SLOTS, Traffic};
use crate::compute::compute;
use crate::engine::Engine;

/// One of the tensors that each trained parameter has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Saved {
    Weight,
    /// By the name that the optimizer declares.
    State(&'static str),
}

impl Saved {
    /// The tensor's name in a checkpoint.
    pub fn name(self, spec: &ParameterSpec) -> String {
        match self {
            Self::Weight => spec.name.clone(),
            Self::State(name) => format!("{}.{name}", spec.name),
        }
    }
}

/// Gives a whole f32 tensor on the CPU, or `None` for zeros.
pub(crate) type Source<'a> = dyn Fn(&ParameterSpec, Saved) -> Result<Option<Tensor>> + 'a;

pub(crate) struct State {
    pub engine: Engine,
    state_names: &'static [&'static str],
    buckets: Vec<Bucket>,
    /// In f32 on the host, by name.
    buffers: HashMap<String, Tensor>,
    traffic: Mutex<Traffic>,
}

impl State {
    pub fn new(engine: Engine, plan: &Plan, source: &Source) -> Result<Self> {
        let state_names = optimizer_state::names(&plan.optimizer);
        let buckets = compute(|| Self::allocate(&engine, &plan.model, state_names))?;
        buckets.iter().try_for_each(|bucket| bucket.fill(&engine, source))?;
        let mut buffers = HashMap::new();
        for spec in lower(&plan.model).parameters.into_iter().filter(|spec| spec.is_buffer) {
            buffers.extend(source(&spec, Saved::Weight)?.map(|value| (spec.name, value)));
        }
        let traffic = Mutex::new(Traffic::new(&buckets));
        Ok(Self { engine, state_names, buckets, buffers, traffic })
    }

    fn allocate(
        engine: &Engine,
        model: &Model,
        state_names: &[&'static str],
    ) -> candle_core::Result<Vec<Bucket>> {
        let layouts = layouts(model, engine.execution.ranks);
        let slot_of = |layout: &Layout| {
            let is_streamed = Sharding::of(layout, engine.execution.shard) == Sharding::Streamed;
            layout.block.filter(|_| is_streamed).map(|block| (block % SLOTS, layout.is_trained))
        };
        let mut slots = HashMap::new();
        for slot in layouts.iter().filter_map(slot_of) {
            let users = layouts.iter().filter(|layout| slot_of(layout) == Some(slot));
            let len = users.map(|layout| layout.len).max().unwrap_or(0);
            if let Entry::Vacant(vacant) = slots.entry(slot) {
                vacant.insert(Buffers::new(&engine.backend, len, slot.1)?);
            }
        }
        let bucket = |layout| {
            let slot = slot_of(&layout).map(|slot| &slots[&slot]);
            Bucket::new(engine, layout, slot, state_names)
        };
        layouts.into_iter().map(bucket).collect()
    }

    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Views for the network. Those of a streamed block hold its numbers only during a visit.
    pub fn weights(&self, model: &Model) -> candle_core::Result<Weights> {
        let buffers = self.buffers.iter();
        let mut views: HashMap<_, _> = buffers
            .map(|(name, value)| (name, Parameter { value: value.clone(), grad: None }))
            .collect();
        for bucket in &self.buckets {
            for (spec, member) in &bucket.layout.members {
                views.insert(&spec.name, bucket.parameter(spec, member)?);
            }
        }
        Weights::new(model, |spec| views.remove(&spec.name).ok_or_else(|| Error::msg("no bucket")))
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
        self.state_names.iter().copied().map(Saved::State)
    }

    /// In the order of `gathered`.
    pub fn trained(&self) -> impl Iterator<Item = &ParameterSpec> {
        let members = self.buckets.iter().flat_map(|bucket| &bucket.layout.members);
        members.map(|(spec, _)| spec).filter(|spec| spec.is_trained)
    }

    /// One whole tensor for each trained parameter, on the first rank. Every rank must go through
    /// all of them. Only one bucket is whole at a time.
    pub fn gathered(&self, saved: Saved) -> impl Iterator<Item = Result<Tensor>> {
        self.buckets.iter().flat_map(move |bucket| {
            let tensors = compute(|| self.gather(bucket, saved));
            let (tensors, failure) = tensors
                .map_or_else(|failure| (Vec::new(), Some(failure)), |tensors| (tensors, None));
            tensors.into_iter().map(Ok).chain(failure.map(Err))
        })
    }

    /// Between steps the gradient is not needed, so saving takes no more of the device's memory.
    fn gather(&self, bucket: &Bucket, saved: Saved) -> candle_core::Result<Vec<Tensor>> {
        let own = bucket.saved.iter().find(|(kind, _)| *kind == saved);
        let (Some((_, own)), Some(grad)) = (own, &bucket.whole.grad) else { return Ok(Vec::new()) };
        let engine = &self.engine;
        self.traffic().await_all_weights(engine)?;
        let whole = if bucket.sharding == Sharding::Replicated {
            engine.team.is_first().then(|| own.to_device(&Device::Cpu)).transpose()?
        } else {
            let kernels = engine.backend.kernels(Op::Copy);
            kernels.set_rows(grad, bucket.range.start, own)?;
            engine.wait(engine.start(Collective::AllGather, grad)?)?;
            let copy = || Tensor::from_vec(grad.to_vec1::<f32>()?, grad.shape(), &Device::Cpu);
            let whole = engine.team.is_first().then(copy).transpose()?;
            kernels.zero(grad).map(|()| whole)?
        };
        engine.team.progress();
        let Some(whole) = whole else { return Ok(Vec::new()) };
        bucket.layout.members.iter().map(|(_, member)| part(&whole, member)).collect()
    }
}

impl Host for State {
    fn prepare(&self, visit: Visit) -> candle_core::Result<()> {
        self.traffic().advance_to(&self.engine, &self.buckets, visit)
    }
}
