//! The peak memory of one device.

use recipec_graph::Activations;

use super::{Execution, Job, Load};
use crate::optimizer_state::{self, Rule};
use crate::parameters::ParameterSpec;
use crate::schema::{Part, Precision, Shard};

const F32: f64 = 4.0;
const MIB: f64 = 1024.0 * 1024.0;
/// The program with the freed pages that its allocator keeps, and its tokenizer with the plan that
/// holds it.
const PROCESS_BYTES: f64 = 48.0 * MIB;
const BYTES_PER_TOKEN_ID: f64 = 1200.0;
/// Allowed for CUDA's context and the workspaces of cuBLAS and NCCL.
const GPU_LIBRARY_BYTES: f64 = 1024.0 * MIB;
/// The head's chunks, as the kernels cut them.
const GPU_LOGITS: f64 = (1 << 27) as f64;
/// The batch in use, its patches, and those that are prepared ahead.
const PIXEL_COPIES: f64 = 5.0;
/// Streamed blocks take turns in two slots.
const SLOTS: f64 = 2.0;
/// In numbers. Freeing a block's gradient that is smaller only fragments the heap.
pub const LEAST_TRANSIENT_GRADIENT: u64 = 1 << 21;

/// The rows of logits that the CPU holds at once. Each chunk packs the head's weight anew, so a
/// trained head gets more, within half of what its own state takes.
pub fn cpu_head_rows([vocabulary, width]: [usize; 2], is_trained: bool) -> usize {
    const MOST_LOGITS: usize = 1 << 26;
    let affordable = if is_trained { (2 * width).min(MOST_LOGITS / vocabulary) } else { 0 };
    affordable.clamp(256, 1024)
}

/// In bytes. Each kind is at its own largest, so they can add up to more than the peak.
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
        let mut memory = self.state(specs, self.has_bf16_source);
        let load = (self.heaviest)(self.samples_at_once());
        let Activations { kept, passing } =
            Activations::of(self.graph, load, self.on_gpu, self.recompute);
        memory.activations = kept * self.number_bytes();
        let has_grouped_products = self.on_gpu && self.execution.precision == Precision::Bf16;
        let passing = passing + self.graph.decoded_numbers(has_grouped_products) as f64;
        let (layer, head) = (passing * self.number_bytes(), self.head_bytes(load));
        // On the CPU, the layers' backward passes take the room that the logits leave.
        let mut step =
            self.pixel_bytes(load) + if self.on_gpu { layer + head } else { layer.max(head) };
        if let Some(teacher) = self.teacher {
            memory.weights += self.state(&teacher.parameters, self.has_bf16_teacher).weights;
            // Its pass is over before the model's begins, and leaves only what its head is given.
            let passing = Activations::of(teacher, load, self.on_gpu, false).passing;
            step = step.max(passing * self.number_bytes() - memory.activations);
            let width = teacher.nodes[teacher.output].width;
            step += load.supervised as f64 * width as f64 * self.number_bytes();
        }
        let largest = specs.iter().map(ParameterSpec::elements).max().unwrap_or(0) as f64;
        let saving = if self.on_gpu { 0.0 } else { 2.0 * F32 * largest };
        memory.scratch = step.max(saving.max(self.update_bytes()) - memory.activations);
        memory.runtime = match self.on_gpu {
            true => GPU_LIBRARY_BYTES,
            false => PROCESS_BYTES + BYTES_PER_TOKEN_ID * self.graph.vocab_size() as f64,
        };
        let Memory { weights, gradients, optimizer, activations, scratch, runtime, .. } = memory;
        let all = weights + gradients + optimizer + activations + scratch + runtime;
        let reused = self.transient_gradient_bytes().min(activations);
        Memory { peak: all - reused, ..memory }
    }

    /// The blocks' gradients take the room that activations leave, unless another pass follows.
    fn transient_gradient_bytes(&self) -> f64 {
        let Execution { ranks, shard, .. } = self.execution;
        let accumulates = self.micro_batch < self.global_batch.div_ceil(ranks);
        if self.on_gpu || accumulates || (ranks > 1 && shard != Shard::None) {
            return 0.0;
        }
        let runs = self.graph.parameters.chunk_by(|a, b| a.block == b.block);
        let trained = |run: &[ParameterSpec]| -> u64 {
            let specs = run.iter().filter(|spec| spec.is_trained && spec.block.is_some());
            specs.map(ParameterSpec::elements).fold(0, u64::saturating_add)
        };
        let transient = runs.map(trained).filter(|&numbers| numbers >= LEAST_TRANSIENT_GRADIENT);
        transient.map(|numbers| numbers as f64 * F32).sum()
    }

    fn number_bytes(&self) -> f64 {
        if self.execution.precision == Precision::Bf16 { 2.0 } else { F32 }
    }

    fn state(&self, specs: &[ParameterSpec], has_bf16_source: bool) -> Memory {
        let Execution { ranks, shard, precision } = self.execution;
        let share = |is_sharded: bool| if is_sharded { (ranks as f64).recip() } else { 1.0 };
        let streams = ranks > 1 && matches!(shard, Shard::Full | Shard::Auto);
        let master_bytes = if precision == Precision::Bf16 { F32 } else { 0.0 };
        // The CPU leaves frozen matrices as they are stored.
        let stays_bf16 = |spec: &ParameterSpec| {
            let is_stored = spec.part == Part::Decoder && spec.added_rows == 0 && !spec.is_trained;
            has_bf16_source && is_stored && spec.is_plain_matrix() && !self.on_gpu && !streams
        };
        let weight_bytes = |spec: &ParameterSpec| match spec.nf4 {
            Some(layout) => layout.words() as f64 * F32,
            None if stays_bf16(spec) => spec.elements() as f64 * 2.0,
            None => spec.elements() as f64 * self.number_bytes(),
        };

        let (mut memory, mut slot) = (Memory::default(), [0.0_f64; 2]);
        for run in specs.chunk_by(|a, b| a.block == b.block) {
            let weights: f64 = run.iter().map(weight_bytes).sum();
            let trained: f64 =
                run.iter().filter(|spec| spec.is_trained).map(|spec| spec.elements() as f64).sum();
            let state: f64 =
                run.iter().map(|spec| optimizer_state::bytes(self.optimizer, spec) as f64).sum();
            let is_streamed = streams && run[0].block.is_some();
            memory.weights += weights * share(is_streamed);
            memory.gradients += trained * F32 * share(is_streamed);
            memory.optimizer += (state + trained * master_bytes) * share(shard != Shard::None);
            if is_streamed {
                slot = [slot[0].max(weights), slot[1].max(trained)];
            }
        }
        memory.weights += SLOTS * slot[0];
        memory.gradients += SLOTS * slot[1] * F32;
        memory
    }

    /// Muon holds two copies of a matrix, and two of its Gram matrix.
    fn update_bytes(&self) -> f64 {
        let specs = self.graph.parameters.iter();
        let matrices = specs.filter(|spec| Rule::of(self.optimizer, spec) == Some(Rule::Muon));
        let numbers = |spec: &ParameterSpec| {
            spec.elements() as f64 + (spec.shape[0].min(spec.shape[1]) as f64).powi(2)
        };
        2.0 * F32 * matrices.map(numbers).fold(0.0, f64::max)
    }

    fn head_bytes(&self, load: Load) -> f64 {
        let rows = load.supervised as f64;
        let vocabulary = self.graph.vocab_size() as f64;
        let models = 1.0 + f64::from(self.teacher.is_some());
        match self.on_gpu {
            true => {
                (rows * vocabulary).min(GPU_LOGITS / models) * (models * F32 + self.number_bytes())
            }
            false => {
                let head = &self.graph.parameters[self.graph.head];
                let chunk = cpu_head_rows([head.shape[0], head.shape[1]], head.is_trained) as f64;
                rows.min(chunk) * vocabulary * models * F32
            }
        }
    }

    fn pixel_bytes(&self, load: Load) -> f64 {
        load.pixels as f64 * 3.0 * F32 * if self.on_gpu { 1.0 } else { PIXEL_COPIES }
    }
}
