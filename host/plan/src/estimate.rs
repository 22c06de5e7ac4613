//! The memory that training needs.

use serde::{Deserialize, Serialize};

use crate::schema::{MlpKind, Precision, Reader, Shard};
use crate::wording::byte_size;
use crate::{Code, Plan, Problem, parameters};

const F32_BYTES: f64 = 4.0;
/// The estimate is a lower bound, so `auto` shards fully beyond this share of a device.
const COMFORTABLE_SHARE: f64 = 0.6;

/// How a plan is spread over devices. An `auto` stands for whatever needs the least memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Execution {
    pub ranks: usize,
    pub shard: Shard,
    pub precision: Precision,
}

impl Execution {
    /// Settles `shard` for devices with `available` bytes each.
    pub fn with_settled_shard(self, plan: &Plan, available: f64) -> Self {
        let fits = |shard| {
            let Memory { state, activations } = Memory::of(plan, Self { shard, ..self });
            state + activations <= COMFORTABLE_SHARE * available
        };
        let shard = match self.shard {
            _ if self.ranks == 1 => Shard::None,
            Shard::Auto if fits(Shard::Optimizer) => Shard::Optimizer,
            Shard::Auto => Shard::Full,
            chosen => chosen,
        };
        Self { shard, ..self }
    }
}

/// Bytes on one device. It leaves out scratch buffers, so it is a lower bound.
struct Memory {
    /// Weights, gradients and both moments.
    state: f64,
    /// What the forward pass keeps for the backward pass.
    activations: f64,
}

impl Memory {
    fn of(plan: &Plan, Execution { ranks, shard, precision }: Execution) -> Self {
        let number_bytes = if precision == Precision::F32 { F32_BYTES } else { 2.0 };
        let master_bytes = if precision == Precision::Bf16 { F32_BYTES } else { 0.0 };
        let share = |is_sharded: bool| if is_sharded { (ranks as f64).recip() } else { 1.0 };
        let bytes = |spec: &parameters::ParameterSpec| {
            let whole = share(spec.block.is_some() && matches!(shard, Shard::Full | Shard::Auto));
            let optimizer = (master_bytes + 2.0 * F32_BYTES) * share(shard != Shard::None);
            let training = if spec.is_trained { F32_BYTES * whole + optimizer } else { 0.0 };
            spec.elements() as f64 * (number_bytes * whole + training)
        };
        let blocks = &plan.model.decoder.blocks;
        let attention = &blocks.attention;
        let inner_copies = if blocks.mlp.kind == MlpKind::Gated { 3 } else { 2 };
        let per_block = (4 * blocks.width
            + 2 * (attention.heads + attention.kv_heads) * attention.head_dim
            + inner_copies * blocks.mlp.ffn * blocks.mlp.experts.map_or(1, |experts| experts.top_k))
            as f64;
        let per_token = match plan.train.recompute {
            true => (blocks.layers * blocks.width) as f64 + per_block,
            false => blocks.layers as f64 * per_block,
        };
        // Other samples may be far shorter than their limit.
        let seq_len =
            if let Reader::Text { .. } = plan.data.reader { plan.data.seq_len } else { 1 };
        let rows = plan.train.micro_batch.min(plan.train.global_batch.div_ceil(ranks));
        Self {
            state: parameters::list(&plan.model).iter().map(bytes).sum(),
            activations: (rows * seq_len) as f64 * per_token * number_bytes,
        }
    }
}

/// The error for a plan that cannot fit in `available` bytes on each device.
pub fn exceeds_memory(plan: &Plan, execution: Execution, available: f64) -> Option<Problem> {
    let Memory { state, activations } = Memory::of(plan, execution);
    (state + activations > available).then(|| {
        let message = format!(
            "training needs at least {} for weights and optimizer state and {} for activations, \
             and a device has {}",
            byte_size(state),
            byte_size(activations),
            byte_size(available)
        );
        let sharded = Memory::of(plan, Execution { shard: Shard::Full, ..execution }).state;
        let hint = if state < available {
            "lower `train.micro_batch` or the sequence length, or set `train.recompute=true`"
        } else if sharded < available {
            "set `parallel.shard=full`"
        } else {
            "use more devices, freeze a part, or choose a smaller model"
        };
        Problem::error(Code::OutOfMemory, message).hint(hint)
    })
}

/// Reads a size such as `80GiB` or `24 GB`.
pub(crate) fn parse_byte_size(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let unit = match unit.trim().to_lowercase().as_str() {
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        "mib" => 1024_f64.powi(2),
        "gib" => 1024_f64.powi(3),
        "tib" => 1024_f64.powi(4),
        _ => return None,
    };
    number.trim().parse::<f64>().ok().filter(|&number| number > 0.0).map(|number| number * unit)
}
