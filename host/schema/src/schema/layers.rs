use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_SIZE;
use super::unknown::{UnknownFields, is_default};

pub(super) const MAX_HEADS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Norm {
    /// LayerNorm or RMSNorm.
    pub kind: NormKind,
    /// Added to the variance.
    #[schemars(range(min = 1e-30, max = 1))]
    pub eps: f64,
    /// Whether a bias follows the scale.
    #[serde(default)]
    pub bias: bool,
}

impl Norm {
    pub fn new(kind: NormKind, eps: f64) -> Self {
        Self { kind, eps, bias: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum NormKind {
    Layer,
    Rms,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Attention {
    /// Query heads.
    #[schemars(range(min = 1, max = MAX_HEADS))]
    pub heads: usize,
    /// Key and value heads. Fewer than `heads` gives grouped-query attention.
    #[schemars(range(min = 1, max = MAX_HEADS))]
    pub kv_heads: usize,
    /// The width of one head.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub head_dim: usize,
    /// Whether the query, key and value projections have biases.
    #[serde(default)]
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    #[serde(default)]
    pub output_bias: bool,
    /// How many tokens a token sees, itself included; null for all before it.
    #[serde(default)]
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub window: Option<usize>,
    /// Multiplies the scores; null for 1 / √`head_dim`.
    #[serde(default)]
    #[schemars(range(max = 1e6), extend("exclusiveMinimum" = 0))]
    pub scale: Option<f64>,
    /// Dropout on the attention weights.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Attention {
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            qkv_bias: false,
            output_bias: false,
            window: None,
            scale: None,
            dropout: 0.0,
            unknown: UnknownFields::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Mlp {
    /// `plain` is down(act(up x)); `gated` is down(act(gate x) × up x).
    pub kind: MlpKind,
    /// The inner width.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub ffn: usize,
    /// `gelu` is exact; `gelu_tanh` is its tanh approximation, and `relu2` the square of `relu`.
    pub activation: Activation,
    /// Whether the projections have biases.
    #[serde(default)]
    pub bias: bool,
    /// Dropout after the activation.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// Makes several such MLPs, and a router that chooses among them for each token.
    #[serde(default)]
    pub experts: Option<Experts>,
    /// For gated experts: caps the gate at this, and multiplies by 1 + up, clamped to ± this.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(max = 1e6), extend("exclusiveMinimum" = 0))]
    pub limit: Option<f64>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Mlp {
    pub fn new(kind: MlpKind, ffn: usize, activation: Activation) -> Self {
        Self {
            kind,
            ffn,
            activation,
            bias: false,
            dropout: 0.0,
            experts: None,
            limit: None,
            unknown: UnknownFields::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Experts {
    /// How many each block has.
    #[schemars(range(min = 2, max = 1024))]
    pub count: usize,
    /// How many each token goes to.
    #[schemars(range(min = 1, max = 1024))]
    pub top_k: usize,
    /// Whether the chosen experts' probabilities are scaled to sum to 1.
    #[serde(default)]
    pub renormalize: bool,
    /// The weight of the balancing loss, which is taken for each sequence over all blocks.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1000))]
    pub balance: f64,
    /// What turns the router's logits into scores.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scoring: Scoring,
    /// Whether a stored bias, which is never trained, is added to the scores for the choice alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub choice_bias: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: Option<ExpertGroups>,
    /// Multiplies the weights of the chosen; null for 1.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(max = 1e6), extend("exclusiveMinimum" = 0))]
    pub scale: Option<f64>,
    /// Whether each expert's weight is also multiplied by a learned number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub learned_scales: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Scoring {
    #[default]
    Softmax,
    Sigmoid,
}

/// A token goes only to experts in its best groups.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ExpertGroups {
    /// How many equal groups the experts form.
    #[schemars(range(min = 1, max = 1024))]
    pub count: usize,
    /// How many of them a token may use.
    #[schemars(range(min = 1, max = 1024))]
    pub top_k: usize,
    /// A group's score is the sum of its best so many.
    #[schemars(range(min = 1, max = 1024))]
    pub best: usize,
}

impl ExpertGroups {
    pub fn new(count: usize, top_k: usize, best: usize) -> Self {
        Self { count, top_k, best }
    }
}

impl Experts {
    pub fn new(count: usize, top_k: usize) -> Self {
        Self {
            count,
            top_k,
            renormalize: false,
            balance: 0.0,
            scoring: Scoring::Softmax,
            choice_bias: false,
            groups: None,
            scale: None,
            learned_scales: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum MlpKind {
    Plain,
    Gated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Activation {
    Gelu,
    GeluTanh,
    QuickGelu,
    Relu,
    Silu,
    Relu2,
    Sigmoid,
    Tanh,
    Identity,
}
