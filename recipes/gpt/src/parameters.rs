//! What `--set` can change, and the defaults of each size.

use recipec_sdk::schema::{Activation, MlpKind, NormKind};
use schemars::JsonSchema;
use serde::Deserialize;

/// Keeps the products below within a guest's 32 bits.
const MAX: usize = 1 << 24;

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// Defaults for the model, batch and rate; `mini` with data, `tiny` without.
    pub size: Option<Size>,
    /// Defaults for the kinds of block; `gpt2` unless set.
    pub style: Option<Style>,
    /// The number of blocks.
    #[schemars(range(min = 1, max = 4096))]
    pub layers: Option<usize>,
    /// The width of the residual stream.
    #[schemars(range(min = 1, max = MAX))]
    pub width: Option<usize>,
    /// The MLP's inner width; 4 × width, or about 8/3 × width if gated.
    #[schemars(range(min = 1, max = MAX))]
    pub ffn: Option<usize>,
    /// Attention heads.
    #[schemars(range(min = 1, max = 4096))]
    pub heads: Option<usize>,
    /// Key and value heads; as many as `heads` unless set.
    #[schemars(range(min = 1, max = 4096))]
    pub kv_heads: Option<usize>,
    /// Tokens in one sample.
    #[schemars(range(min = 1, max = MAX))]
    pub seq_len: Option<usize>,
    /// Dropout on embeddings, attention and residual branches; 0, or as `model` says, unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: Option<f64>,
    /// Patterns of the pretrained parameters that do not train.
    pub freeze: Option<Vec<String>>,
    /// LayerNorm or RMSNorm.
    pub norm: Option<NormKind>,
    /// A learned position table, or rotary positions.
    pub positions: Option<PositionKind>,
    /// The base of rotary positions; 10000 unless set.
    #[schemars(range(min = 1, max = 1e30))]
    pub rope_base: Option<f64>,
    /// A plain or a gated MLP.
    pub mlp: Option<MlpKind>,
    /// The MLP's activation.
    pub activation: Option<Activation>,
    /// Whether projections and LayerNorms have biases.
    pub bias: Option<bool>,
    /// Whether the head shares the embedding's weights.
    pub tied_head: Option<bool>,
    /// The vocabulary is padded to a multiple of this; 128 unless set.
    #[schemars(range(min = 1, max = MAX))]
    pub vocab_multiple: Option<usize>,
}

impl Parameters {
    /// The parameters that shape a fresh model, and whether each is set.
    pub fn of_a_fresh_model(&self) -> Vec<(&'static str, bool)> {
        macro_rules! named {
            ($($field:ident),*) => { vec![$((stringify!($field), self.$field.is_some())),*] };
        }
        named![
            size,
            style,
            layers,
            width,
            ffn,
            heads,
            kv_heads,
            norm,
            positions,
            rope_base,
            mlp,
            activation,
            bias,
            tied_head,
            vocab_multiple
        ]
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    Gpt2,
    Llama,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PositionKind {
    Learned,
    Rope,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Tiny,
    Mini,
    Small,
    Medium,
    Large,
    Xl,
}

pub struct Preset {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub seq_len: usize,
    pub steps: u64,
    pub global_batch: usize,
    pub micro_batch: usize,
    pub lr: f64,
}

impl Size {
    /// `tiny` and `mini` suit a laptop. The rest are the four GPT-2 sizes, with half a million
    /// tokens a step and about 20 tokens for each weight.
    pub fn preset(self) -> Preset {
        let (layers, width, heads, seq_len, steps, global_batch, micro_batch, lr) = match self {
            Self::Tiny => (2, 64, 4, 128, 1000, 16, 16, 5e-3),
            Self::Mini => (4, 128, 4, 128, 2000, 32, 32, 2e-3),
            Self::Small => (12, 768, 12, 1024, 5000, 512, 4, 6e-4),
            Self::Medium => (24, 1024, 16, 1024, 14_000, 512, 2, 3e-4),
            Self::Large => (36, 1280, 20, 1024, 30_000, 512, 1, 2.5e-4),
            Self::Xl => (48, 1600, 25, 1024, 60_000, 512, 1, 2e-4),
        };
        Preset { layers, width, heads, seq_len, steps, global_batch, micro_batch, lr }
    }
}
