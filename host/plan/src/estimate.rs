//! The memory that training needs.

use crate::schema::{DeviceCount, MlpKind, Shard};
use crate::wording::byte_size;
use crate::{Code, Plan, Problem, parameters};

const F32_BYTES: f64 = 4.0;

/// Bytes on one device, in f32. It leaves out scratch buffers, so it is a lower bound.
struct Memory {
    /// Weights, gradients and both moments.
    state: f64,
    /// What the forward pass keeps for the backward pass.
    activations: f64,
}

impl Memory {
    fn of(plan: &Plan, devices: usize) -> Self {
        let devices = devices as f64;
        let copies = match plan.parallel.shard {
            Shard::None => 4.0,
            Shard::Optimizer => 2.0 + 2.0 / devices,
            Shard::Full | Shard::Auto => 4.0 / devices,
        };
        let blocks = &plan.model.decoder.blocks;
        let attention = &blocks.attention;
        let inner_copies = if blocks.mlp.kind == MlpKind::Gated { 3 } else { 2 };
        let per_block = (4 * blocks.width
            + 2 * (attention.heads + attention.kv_heads) * attention.head_dim
            + inner_copies * blocks.mlp.ffn) as f64;
        let per_token = match plan.train.recompute {
            true => (blocks.layers * blocks.width) as f64 + per_block,
            false => blocks.layers as f64 * per_block,
        };
        // A conversation may be far shorter than its limit.
        let seq_len =
            if plan.data.reader.conversations().is_some() { 1 } else { plan.data.seq_len };
        let tokens = plan.train.micro_batch.min(plan.train.global_batch) * seq_len;
        let (all, trained) = parameters::count(&plan.model);
        let frozen_copies = f64::min(copies / 4.0, 1.0);
        Self {
            state: (copies * trained as f64 + frozen_copies * (all - trained) as f64) * F32_BYTES,
            activations: tokens as f64 * per_token * F32_BYTES,
        }
    }
}

/// The error for a plan that cannot fit in `available` bytes on each of `devices`.
pub fn exceeds_memory(plan: &Plan, devices: DeviceCount, available: f64) -> Option<Problem> {
    let devices = match devices {
        DeviceCount::Exactly(count) => count,
        DeviceCount::Auto(_) => 1,
    };
    let Memory { state, activations } = Memory::of(plan, devices);
    (state + activations > available).then(|| {
        let message = format!(
            "training needs at least {} for weights and optimizer state and {} for activations, \
             and a device has {}",
            byte_size(state),
            byte_size(activations),
            byte_size(available)
        );
        let hint = match state < available {
            true => {
                "lower `train.micro_batch` or the sequence length, or set `train.recompute=true`"
            }
            false => "choose a smaller model",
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
