use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_SIZE;

const MAX_LAYERS: usize = 4096;
const MAX_HEADS: usize = 4096;

/// A model, described as building blocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Model {
    pub decoder: Decoder,
}

impl Model {
    pub fn new(decoder: Decoder) -> Self {
        Self { decoder }
    }
}

/// A causal language model: embedding, blocks, final norm and head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Decoder {
    /// Rows of the embedding and the head. Rows beyond the tokenizer's ids are padding.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub vocab_size: usize,
    pub positions: Positions,
    /// Dropout on the embeddings.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub embedding_dropout: f64,
    pub blocks: Blocks,
    /// Whether the head shares the embedding's weights.
    #[serde(default)]
    pub tied_head: bool,
    /// The standard deviation of fresh weights. Projections into the residual stream divide it
    /// by √(2 × layers).
    #[serde(default = "default_init_std")]
    #[schemars(range(max = 100), extend("exclusiveMinimum" = 0))]
    pub init_std: f64,
}

fn default_init_std() -> f64 {
    0.02
}

impl Decoder {
    pub fn new(vocab_size: usize, positions: Positions, blocks: Blocks) -> Self {
        let init_std = default_init_std();
        Self { vocab_size, positions, embedding_dropout: 0.0, blocks, tied_head: false, init_std }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Positions {
    /// A trained table that is added to the embeddings.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Learned {
        /// Rows of the table: the longest sequence.
        #[schemars(range(min = 1, max = MAX_SIZE))]
        max_len: usize,
    },
    /// Rotary positions, which pair the two halves of each head.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Rope {
        /// The base of the wavelengths, often called theta.
        #[schemars(range(min = 1, max = 1e30))]
        base: f64,
    },
}

impl Positions {
    pub fn learned(max_len: usize) -> Self {
        Self::Learned { max_len }
    }

    pub fn rope(base: f64) -> Self {
        Self::Rope { base }
    }
}

/// A stack of pre-norm transformer blocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Blocks {
    /// The number of blocks.
    #[schemars(range(min = 1, max = MAX_LAYERS))]
    pub layers: usize,
    /// The width of the residual stream.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub width: usize,
    pub norm: Norm,
    pub attention: Attention,
    pub mlp: Mlp,
    /// Dropout on each branch before it joins the residual stream.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub residual_dropout: f64,
}

impl Blocks {
    pub fn new(layers: usize, width: usize, norm: Norm, attention: Attention, mlp: Mlp) -> Self {
        Self { layers, width, norm, attention, mlp, residual_dropout: 0.0 }
    }
}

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
    /// Dropout on the attention weights.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
}

impl Attention {
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads, kv_heads, head_dim, qkv_bias: false, output_bias: false, dropout: 0.0 }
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
    /// `gelu` is exact; `gelu_tanh` is its tanh approximation.
    pub activation: Activation,
    /// Whether the projections have biases.
    #[serde(default)]
    pub bias: bool,
}

impl Mlp {
    pub fn new(kind: MlpKind, ffn: usize, activation: Activation) -> Self {
        Self { kind, ffn, activation, bias: false }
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
    Relu,
    Silu,
}
