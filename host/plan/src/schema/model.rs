use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Connector, Export, MAX_SIZE, Pretrained, Vision, default_init_std};

const MAX_LAYERS: usize = 4096;
const MAX_HEADS: usize = 4096;

/// A model, described as building blocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Model {
    /// The image encoder, in a model that sees.
    #[serde(default)]
    pub vision: Option<Vision>,
    /// Joins the image encoder to the decoder.
    #[serde(default)]
    pub connector: Option<Connector>,
    pub decoder: Decoder,
    /// Where parts get their weights. The others start fresh.
    #[serde(default)]
    pub pretrained: Vec<Pretrained>,
    /// Patterns of the parameters that are not trained, as in `optimizer.groups`.
    #[serde(default)]
    pub frozen: Vec<String>,
    /// Null if transformers has no such architecture.
    #[serde(default)]
    pub export: Option<Export>,
}

impl Model {
    pub fn new(decoder: Decoder) -> Self {
        Self {
            vision: None,
            connector: None,
            decoder,
            pretrained: Vec::new(),
            frozen: Vec::new(),
            export: None,
        }
    }

    /// The rows that one tile gives the decoder.
    pub fn tokens_per_tile(&self) -> usize {
        self.vision.as_ref().zip(self.connector.as_ref()).map_or(0, |(vision, connector)| {
            vision.positions().saturating_sub(vision.features.drop_first.into())
                / connector.merge.pow(2)
        })
    }
}

/// A causal language model: embedding, blocks, final norm and head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Decoder {
    /// Rows of the embedding and the head. Rows beyond the tokenizer's ids are padding.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub vocab_size: usize,
    /// How many of those rows stored weights lack. They start as the mean of the others.
    #[serde(default)]
    #[schemars(range(max = MAX_SIZE))]
    pub added_rows: usize,
    /// An id whose embedding learns nothing from being looked up, as with PyTorch's `padding_idx`.
    #[serde(default)]
    pub padding_id: Option<u32>,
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
    /// A note for plugins on where the description came from. The host does not read it.
    #[serde(default)]
    pub family: Option<String>,
}

impl Decoder {
    pub fn new(vocab_size: usize, positions: Positions, blocks: Blocks) -> Self {
        Self {
            vocab_size,
            added_rows: 0,
            padding_id: None,
            positions,
            embedding_dropout: 0.0,
            blocks,
            tied_head: false,
            init_std: default_init_std(),
            family: None,
        }
    }

    /// Sets the dropout on embeddings, attention weights and residual branches.
    pub fn set_dropout(&mut self, probability: f64) {
        self.embedding_dropout = probability;
        self.blocks.attention.dropout = probability;
        self.blocks.residual_dropout = probability;
    }

    /// Grows the embedding and the head, if they have fewer rows than a tokenizer has ids.
    pub fn make_room_for(&mut self, ids: usize) {
        let added = ids.saturating_sub(self.vocab_size);
        self.vocab_size += added;
        self.added_rows += added;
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
        /// The length that the model is made for, where it is known.
        #[serde(default)]
        #[schemars(range(min = 1, max = MAX_SIZE))]
        max_len: Option<usize>,
        /// Slows the long wavelengths, for a longer context.
        #[serde(default)]
        scaling: Option<RopeScaling>,
    },
}

/// Wavelengths above `longest` are stretched by `factor`, those below `shortest` are kept, and
/// those between are blended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RopeScaling {
    /// The stretch.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub factor: f64,
    /// In tokens.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub shortest: f64,
    /// In tokens.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub longest: f64,
}

impl RopeScaling {
    pub fn new(factor: f64, shortest: f64, longest: f64) -> Self {
        Self { factor, shortest, longest }
    }
}

impl Positions {
    pub fn learned(max_len: usize) -> Self {
        Self::Learned { max_len }
    }

    pub fn rope(base: f64) -> Self {
        Self::scaled_rope(base, None, None)
    }

    pub fn scaled_rope(base: f64, max_len: Option<usize>, scaling: Option<RopeScaling>) -> Self {
        Self::Rope { base, max_len, scaling }
    }

    pub fn max_len(&self) -> Option<usize> {
        match *self {
            Self::Learned { max_len } => Some(max_len),
            Self::Rope { max_len, .. } => max_len,
        }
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
    /// How many tokens a token sees, itself included; null for all before it.
    #[serde(default)]
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub window: Option<usize>,
    /// Dropout on the attention weights.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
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
            dropout: 0.0,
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
    QuickGelu,
    Relu,
    Silu,
}
