//! The peak memory of one device. It follows what the tape keeps, op by op.

use super::{Execution, Job, Load};
use crate::parameters::{self, ParameterSpec};
use crate::schema::{Blocks, MlpKind, Part, Precision, Shard};

const F32: f64 = 4.0;
const MIB: f64 = 1024.0 * 1024.0;
/// The program itself, and its tokenizer with the plan that holds it.
const PROCESS_BYTES: f64 = 40.0 * MIB;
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
    /// Both moments, and in bf16 the master weights.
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
        let specs = parameters::list(self.model);
        let mut memory = self.state(&specs);
        let load = (self.heaviest)(self.samples_at_once());
        let (kept, passing) = self.numbers_in_blocks(&specs, load);
        memory.activations = kept * self.number_bytes();
        let step = passing * self.number_bytes() + self.head_bytes(load) + self.pixel_bytes(load);
        let largest = specs.iter().map(ParameterSpec::elements).max().unwrap_or(0) as f64;
        let saving = if self.on_gpu { 0.0 } else { 2.0 * F32 * largest };
        memory.scratch = step.max(saving - memory.activations);
        memory.runtime = match self.on_gpu {
            true => GPU_LIBRARY_BYTES,
            false => PROCESS_BYTES + BYTES_PER_TOKEN_ID * self.model.decoder.vocab_size as f64,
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
        let moments = if precision == Precision::Bf16 { 3.0 } else { 2.0 };
        let (mut memory, mut slot) = (Memory::default(), [0.0_f64; 2]);
        for run in specs.chunk_by(|a, b| a.block == b.block) {
            let elements = |spec: &ParameterSpec| spec.elements() as f64;
            let all: f64 = run.iter().map(elements).sum();
            let trained: f64 = run.iter().filter(|spec| spec.is_trained).map(elements).sum();
            let is_streamed = streams && run[0].block.is_some();
            memory.weights += all * self.number_bytes() * share(is_streamed);
            memory.gradients += trained * F32 * share(is_streamed);
            memory.optimizer += trained * moments * F32 * share(shard != Shard::None);
            if is_streamed {
                slot = [slot[0].max(all), slot[1].max(trained)];
            }
        }
        memory.weights += SLOTS * slot[0] * self.number_bytes();
        memory.gradients += SLOTS * slot[1] * F32;
        memory
    }

    /// The numbers that all blocks keep, and the most that pass through one.
    fn numbers_in_blocks(&self, specs: &[ParameterSpec], load: Load) -> (f64, f64) {
        let model = self.model;
        let (mut kept, mut passing, mut is_reached) = (0.0, 0.0_f64, false);
        for run in specs.chunk_by(|a, b| a.block == b.block) {
            let is_trained = run.iter().any(|spec| spec.is_trained);
            is_reached |= is_trained;
            let (blocks, rows, source_rows) = match (run[0].part, &model.vision, &model.encoder) {
                _ if run[0].block.is_none() => continue,
                (Part::Vision, Some(vision), _) => {
                    (&vision.blocks, load.tiles as f64 * vision.positions() as f64, 0.0)
                }
                (Part::Encoder, _, Some(encoder)) => (&encoder.blocks, load.source as f64, 0.0),
                _ => (&model.decoder.blocks, load.tokens as f64, load.source as f64),
            };
            let all = self.kept_by(blocks, [rows, source_rows], is_trained);
            let mut own = rows * (3.0 * inner_width(blocks) + 4.0 * blocks.width as f64);
            if is_reached && self.recompute {
                kept += rows * blocks.width as f64;
                own += all;
            } else if is_reached {
                kept += all;
            }
            passing = passing.max(own);
        }
        (kept, passing)
    }

    /// A projection keeps its input only if it is trained.
    fn kept_by(&self, blocks: &Blocks, [rows, source_rows]: [f64; 2], is_trained: bool) -> f64 {
        let (width, inputs) = (blocks.width as f64, f64::from(is_trained));
        let [queries, keys] = [blocks.attention.heads, blocks.attention.kv_heads]
            .map(|heads| heads as f64 * blocks.attention.head_dim as f64);
        // The GPU's kernel keeps its output, with what rounding took from it.
        let mixed = if self.on_gpu { 2.0 } else { inputs };
        // The CPU computes the outputs of norms and activations again, but not those of dropout.
        let normed = if self.on_gpu { inputs } else { 0.0 };
        let activated = if blocks.mlp.dropout > 0.0 { inputs } else { normed };
        let norm = (1.0 + normed) * width;
        let attention =
            |key_rows: f64| rows * (norm + (1.0 + mixed) * queries) + key_rows * 2.0 * keys;
        let factors = if blocks.mlp.kind == MlpKind::Gated { 2.0 } else { 1.0 };
        let routed = blocks.mlp.experts.map_or(0.0, |experts| experts.top_k as f64 * 2.0 * width);
        attention(rows)
            + if source_rows > 0.0 { attention(source_rows) } else { 0.0 }
            + rows * (norm + routed + (factors + activated) * inner_width(blocks))
    }

    fn head_bytes(&self, load: Load) -> f64 {
        let (rows, vocabulary) = (load.supervised as f64, self.model.decoder.vocab_size as f64);
        match self.on_gpu {
            true => (rows * vocabulary).min(GPU_LOGITS) * (F32 + self.number_bytes()),
            false => rows.min(CPU_HEAD_ROWS) * vocabulary * F32,
        }
    }

    fn pixel_bytes(&self, load: Load) -> f64 {
        let side = self.model.vision.as_ref().map_or(0, |vision| vision.image_size) as f64;
        load.tiles as f64 * 3.0 * side * side * F32 * if self.on_gpu { 1.0 } else { PIXEL_COPIES }
    }
}

fn inner_width(blocks: &Blocks) -> f64 {
    blocks.mlp.ffn as f64 * blocks.mlp.experts.map_or(1, |experts| experts.top_k) as f64
}
