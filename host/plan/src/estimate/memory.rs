//! The peak memory of one device.

use recipec_graph::Activations;

use super::{Execution, Job, Load};
use crate::optimizer_state;
use crate::parameters::ParameterSpec;
use crate::schema::{Precision, Shard};

const F32: f64 = 4.0;
const MIB: f64 = 1024.0 * 1024.0;
/// The program with the freed pages that its allocator keeps, and its tokenizer with the plan that
/// holds it.
const PROCESS_BYTES: f64 = 64.0 * MIB;
const BYTES_PER_TOKEN_ID: f64 = 2000.0;
/// Allowed for CUDA's context and the workspaces of cuBLAS and NCCL.
const GPU_LIBRARY_BYTES: f64 = 1024.0 * MIB;
/// The head's chunks, as the kernels cut them.
const CPU_HEAD_ROWS: f64 = 256.0;
const GPU_LOGITS: f64 = (1 << 28) as f64;
/// The batch in use, its patches, and those that are prepared ahead.
const PIXEL_COPIES: f64 = 5.0;
/// Streamed blocks take turns in two slots.
const SLOTS: f64 = 2.0;

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    pub weights: f64,
    pub gradients: f64,
    /// Its state, and in bf16 the master weights.
    pub optimizer: f64,
    /// What the forward pass keeps for the backward pass.
    pub activations: f64,
    /// What lives only within one op, or while a tensor is saved.
    pub scratch: f64,
    pub runtime: f64,
    pub peak: f64,
}

impl Job<'_> {
    pub fn memory(&self) -> Memory {
        let specs = &self.graph.parameters;
        let mut memory = self.state(specs);
        let load = (self.heaviest)(self.samples_at_once());
        let Activations { kept, passing } =
            Activations::of(self.graph, load, self.on_gpu, self.recompute);
        memory.activations = kept * self.number_bytes();
        let step = passing * self.number_bytes() + self.head_bytes(load) + self.pixel_bytes(load);
        let largest = specs.iter().map(ParameterSpec::elements).max().unwrap_or(0) as f64;
        let saving = if self.on_gpu { 0.0 } else { 2.0 * F32 * largest };
        memory.scratch = step.max(saving - memory.activations);
        memory.runtime = match self.on_gpu {
            true => GPU_LIBRARY_BYTES,
            false => PROCESS_BYTES + BYTES_PER_TOKEN_ID * self.graph.vocab_size() as f64,
        };
        let Memory { weights, gradients, optimizer, activations, scratch, runtime, .. } = memory;
        Memory { peak: weights + gradients + optimizer + activations + scratch + runtime, ..memory }
    }

    fn number_bytes(&self) -> f64 {
        if self.execution.precision == Precision::Bf16 { 2.0 } else { F32 }
    }

    fn state(&self, specs: &[ParameterSpec]) -> Memory {
        let Execution { ranks, shard, precision } = self.execution;
        let share = |is_sharded: bool| if is_sharded { (ranks as f64).recip() } else { 1.0 };
        let streams = ranks > 1 && matches!(shard, Shard::Full | Shard::Auto);
        let master_weights = usize::from(precision == Precision::Bf16);
        let states = (optimizer_state::names(self.optimizer).len() + master_weights) as f64;
        let (mut memory, mut slot) = (Memory::default(), [0.0_f64; 2]);
        for run in specs.chunk_by(|a, b| a.block == b.block) {
            let elements = |spec: &ParameterSpec| spec.elements() as f64;
            let all: f64 = run.iter().map(elements).sum();
            let trained: f64 = run.iter().filter(|spec| spec.is_trained).map(elements).sum();
            let is_streamed = streams && run[0].block.is_some();
            memory.weights += all * self.number_bytes() * share(is_streamed);
            memory.gradients += trained * F32 * share(is_streamed);
            memory.optimizer += trained * states * F32 * share(shard != Shard::None);
            if is_streamed {
                slot = [slot[0].max(all), slot[1].max(trained)];
            }
        }
        memory.weights += SLOTS * slot[0] * self.number_bytes();
        memory.gradients += SLOTS * slot[1] * F32;
        memory
    }

    fn head_bytes(&self, load: Load) -> f64 {
        let rows = load.supervised as f64;
        let vocabulary = self.graph.vocab_size() as f64;
        match self.on_gpu {
            true => (rows * vocabulary).min(GPU_LOGITS) * (F32 + self.number_bytes()),
            false => rows.min(CPU_HEAD_ROWS) * vocabulary * F32,
        }
    }

    fn pixel_bytes(&self, load: Load) -> f64 {
        load.pixels as f64 * 3.0 * F32 * if self.on_gpu { 1.0 } else { PIXEL_COPIES }
    }
}
