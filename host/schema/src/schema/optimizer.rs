use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unknown::is_default;
use super::{MAX_PATTERNS, MAX_STEPS, one};

/// How gradients change the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Optimizer {
    /// The rule of the update. `adamw8bit` keeps each moment in a byte. `muon` is for the layers'
    /// matrices, with AdamW for the rest.
    #[serde(skip_serializing_if = "is_default")]
    pub kind: OptimizerKind,
    /// The peak learning rate.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub lr: f64,
    /// The decay of the first and second moments, each from 0 to below 1.
    pub betas: [f64; 2],
    /// For `muon`, the decay of its momentum; null for 0.95.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub momentum: Option<f64>,
    /// Added to the root of the second moment.
    // Any less cannot make up for a second moment that has underflowed in f32.
    #[schemars(range(min = 1e-16, max = 1e30))]
    pub eps: f64,
    /// Decoupled weight decay. Norms and biases get none, unless a group says so.
    #[schemars(range(min = 0))]
    pub weight_decay: f64,
    /// The largest gradient norm; null turns clipping off.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub clip: Option<f64>,
    /// Exceptions for some parameters. The first group that matches applies.
    #[schemars(length(max = MAX_PATTERNS))]
    pub groups: Vec<Group>,
    pub schedule: Schedule,
}

impl Default for Optimizer {
    fn default() -> Self {
        Self {
            kind: OptimizerKind::default(),
            lr: 3e-4,
            betas: [0.9, 0.95],
            momentum: None,
            eps: 1e-8,
            weight_decay: 0.1,
            clip: Some(1.0),
            groups: Vec::new(),
            schedule: Schedule::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum OptimizerKind {
    #[default]
    Adamw,
    Adamw8bit,
    Muon,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Group {
    /// A parameter's name or a dotted prefix of it. `*` stands for any text.
    pub parameters: String,
    /// Multiplies the learning rate.
    #[serde(default = "one::<f64>")]
    #[schemars(range(min = 0))]
    pub lr_scale: f64,
    /// Replaces the weight decay.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub weight_decay: Option<f64>,
}

impl Group {
    pub fn new(parameters: impl Into<String>, lr_scale: f64) -> Self {
        Self { parameters: parameters.into(), lr_scale, weight_decay: None }
    }
}

/// The learning rate over time: a linear warmup, a decay, then a tail at the minimum.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Schedule {
    /// The shape of the decay.
    pub kind: ScheduleKind,
    /// Steps of warmup. An alternative to `warmup_ratio`.
    #[schemars(range(max = MAX_STEPS))]
    pub warmup_steps: Option<u64>,
    /// Warmup as a share of the run, rounded up to whole steps.
    #[schemars(range(min = 0, max = 1))]
    pub warmup_ratio: Option<f64>,
    /// Steps at the minimum rate that end the run.
    #[schemars(range(max = MAX_STEPS))]
    pub constant_steps: u64,
    /// The rate that the decay ends at. An alternative to `min_lr_ratio`; 0 without either.
    #[schemars(range(min = 0))]
    pub min_lr: Option<f64>,
    /// The minimum rate as a share of the peak.
    #[schemars(range(min = 0, max = 1))]
    pub min_lr_ratio: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum ScheduleKind {
    #[default]
    Constant,
    Cosine,
    Linear,
    InverseSqrt,
}
