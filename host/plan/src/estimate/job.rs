//! A model on some devices.

use recipec_graph::{Graph, Load, lower};
use serde::{Deserialize, Serialize};

use crate::schema::{
    DeviceCount, Dtype, Optimizer, Parallel, Part, Plan, Precision, Pretrained, Shard, Train,
};

/// The language model's weights, unless they are a checkpoint's, which are in f32 whatever its run
/// started from.
pub fn stored_decoder(sources: &[Pretrained]) -> Option<&Pretrained> {
    sources.iter().find(|it| it.parts.contains(&Part::Decoder) && it.stored.is_some())
}

/// How a plan is spread over devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Execution {
    pub ranks: usize,
    pub shard: Shard,
    pub precision: Precision,
}

/// A plan's models, lowered.
pub struct Graphs {
    pub model: Graph,
    pub teacher: Option<Graph>,
}

impl Graphs {
    pub fn of(plan: &Plan) -> Self {
        Self { model: lower(&plan.model), teacher: plan.teacher().map(lower) }
    }
}

/// A model on some devices. An `auto` shard stands for whatever needs the least memory.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub graph: &'a Graph,
    pub teacher: Option<&'a Graph>,
    pub optimizer: &'a Optimizer,
    pub execution: Execution,
    pub on_gpu: bool,
    pub global_batch: usize,
    pub micro_batch: usize,
    pub recompute: bool,
    /// Whether the language model is stored in bf16.
    pub has_bf16_source: bool,
    pub has_bf16_teacher: bool,
    /// The heaviest micro-batch of so many samples.
    pub heaviest: &'a dyn Fn(usize) -> Load,
}

impl<'a> Job<'a> {
    /// On the devices that `parallel` names, or else on one.
    pub fn new(
        graph: &'a Graph,
        (train, optimizer, parallel): (&Train, &'a Optimizer, &Parallel),
        on_gpu: bool,
        heaviest: &'a dyn Fn(usize) -> Load,
    ) -> Self {
        let ranks = match parallel.devices {
            DeviceCount::Exactly(count) => count,
            DeviceCount::Auto(_) => 1,
        };
        let precision = match train.precision {
            Precision::Auto if on_gpu => Precision::Bf16,
            Precision::Auto => Precision::F32,
            chosen => chosen,
        };
        let Train { global_batch, micro_batch, recompute, .. } = *train;
        let execution = Execution { ranks, shard: parallel.shard, precision };
        Self {
            graph,
            teacher: None,
            optimizer,
            execution,
            on_gpu,
            global_batch,
            micro_batch,
            recompute,
            has_bf16_source: false,
            has_bf16_teacher: false,
            heaviest,
        }
    }

    pub fn of_plan(
        plan: &'a Plan,
        graphs: &'a Graphs,
        on_gpu: bool,
        heaviest: &'a dyn Fn(usize) -> Load,
    ) -> Self {
        let settings = (&plan.train, &plan.optimizer, &plan.parallel);
        let source = plan.source_settings.as_ref();
        let is_stored = stored_decoder(&plan.model.pretrained).is_some();
        Self {
            teacher: graphs.teacher.as_ref(),
            has_bf16_source: is_stored && source.is_some_and(|it| it.dtype == Some(Dtype::Bf16)),
            has_bf16_teacher: source.is_some_and(|it| it.teacher_dtype == Some(Dtype::Bf16)),
            ..Self::new(&graphs.model, settings, on_gpu, heaviest)
        }
    }

    pub fn on_ranks(self, ranks: usize) -> Self {
        Self { execution: Execution { ranks, ..self.execution }, ..self }
    }

    pub(super) fn sharded(self, shard: Shard) -> Self {
        Self { execution: Execution { shard, ..self.execution }, ..self }
    }

    /// The most samples that a device really has at once.
    pub fn samples_at_once(&self) -> usize {
        self.micro_batch.min(self.global_batch.div_ceil(self.execution.ranks))
    }
}
