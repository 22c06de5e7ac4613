use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{MAX_SIZE, MAX_STEPS};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Train {
    /// The run's length in optimizer steps. An alternative to `epochs`.
    #[schemars(range(min = 1, max = MAX_STEPS))]
    pub steps: Option<u64>,
    /// The run's length in passes over the data, rounded up to whole steps.
    #[schemars(range(max = 1_000_000), extend("exclusiveMinimum" = 0))]
    pub epochs: Option<f64>,
    /// Samples in one optimizer step, over all devices.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub global_batch: usize,
    /// Starts with smaller batches.
    pub rampup: Option<Rampup>,
    /// The most samples that a device works on at once. It changes memory use, not results.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub micro_batch: usize,
    /// Fixes the fresh weights, the data order and the dropout masks.
    pub seed: u64,
    /// `auto` is `bf16` on a GPU and `f32` on the CPU. Under `bf16`, master weights, gradients
    /// and sums stay in f32.
    pub precision: Precision,
    /// The share of each label's probability that is spread over the vocabulary.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub label_smoothing: f64,
    /// Whether to compute each block again in the backward pass, to save memory.
    pub recompute: bool,
}

impl Default for Train {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: None,
            global_batch: 8,
            rampup: None,
            micro_batch: 8,
            seed: 1234,
            precision: Precision::Auto,
            label_smoothing: 0.0,
            recompute: false,
        }
    }
}

/// The global batch grows in equal stages, as with Megatron's `rampup_batch_size`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Rampup {
    /// The first batch.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub start: usize,
    /// What each stage adds.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub increment: usize,
    /// The samples after which the batch is full.
    #[schemars(range(min = 1, max = MAX_STEPS))]
    pub samples: u64,
}

impl Rampup {
    pub fn new(start: usize, increment: usize, samples: u64) -> Self {
        Self { start, increment, samples }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Precision {
    Auto,
    F32,
    Bf16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Parallel {
    /// The number of devices that batches and memory are checked for.
    pub devices: DeviceCount,
    /// The memory of one device, as `"80GiB"` or `"24GB"`. A plan that needs more is refused. The
    /// device counts as a GPU.
    pub memory: Option<String>,
    /// What is divided among devices: nothing, the optimizer's state, or weights and gradients
    /// too. `auto` is `optimizer` where that leaves room, and otherwise `full`.
    pub shard: Shard,
    /// A run on several devices ends when it makes no progress for this long.
    #[schemars(range(min = 2, max = 1_000_000))]
    pub stall_seconds: u64,
}

impl Default for Parallel {
    fn default() -> Self {
        Self {
            devices: DeviceCount::default(),
            memory: None,
            shard: Shard::Auto,
            stall_seconds: 600,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum DeviceCount {
    Auto(Auto),
    Exactly(#[schemars(range(min = 1, max = MAX_SIZE))] usize),
}

impl Default for DeviceCount {
    fn default() -> Self {
        Self::Auto(Auto::Auto)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Auto {
    Auto,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Shard {
    #[default]
    Auto,
    None,
    Optimizer,
    Full,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Eval {
    /// Steps between measurements of the validation loss. The last step always measures it.
    #[schemars(range(min = 1))]
    pub every: Option<u64>,
    /// The most samples in one measurement, spread evenly over the split; null takes them all.
    #[schemars(range(min = 1))]
    pub max_samples: Option<u64>,
    /// How many validation conversations are answered, or sources translated, after the last step.
    pub answers: u64,
    /// Stops the run after this many measurements in a row without a new lowest validation loss.
    #[schemars(range(min = 1))]
    pub patience: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Steps between checkpoints. The last step always saves.
    #[schemars(range(min = 1))]
    pub every: Option<u64>,
    /// Also saves when this long has passed since the last checkpoint.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub every_minutes: Option<f64>,
    /// How many of the latest checkpoints stay; null keeps them all.
    #[schemars(range(min = 1))]
    pub keep: Option<usize>,
    /// Also saves at each new lowest validation loss, and keeps the best beside the latest.
    pub keep_best: bool,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self { every: None, every_minutes: None, keep: None, keep_best: true }
    }
}
