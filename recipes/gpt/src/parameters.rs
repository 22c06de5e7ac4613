//! What `--set` can change.

use recipec_recipe_common::{MAX, Size, Sizes, Style, Teaching, Tuning};
use recipec_sdk::schema::{Activation, MlpKind, NormKind};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// Defaults for the model, batch and rate; `mini` with data, `tiny` without.
    pub(crate) size: Option<Size>,
    /// Defaults for the kinds of block; `gpt2` unless set.
    pub(crate) style: Option<Style>,
    #[serde(flatten)]
    pub(crate) sizes: Sizes,
    /// Tokens in one sample.
    #[schemars(range(min = 1, max = MAX))]
    pub(crate) seq_len: Option<usize>,
    /// Dropout on embeddings, attention and residual branches; 0, or as `model` says, unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub(crate) dropout: Option<f64>,
    /// The weight of the experts' balancing loss; as `model` says unless set.
    #[schemars(range(min = 0, max = 1000))]
    pub(crate) balance: Option<f64>,
    /// Tokens to add to the tokenizer. Their rows train, under LoRA too.
    pub(crate) special_tokens: Option<Vec<String>>,
    #[serde(flatten)]
    pub(crate) tuning: Tuning,
    #[serde(flatten)]
    pub(crate) teaching: Teaching,
    /// LayerNorm or RMSNorm.
    pub(crate) norm: Option<NormKind>,
    /// A learned position table, or rotary positions.
    pub(crate) positions: Option<PositionKind>,
    /// The base of rotary positions; 10000 unless set.
    #[schemars(range(min = 1, max = 1e30))]
    pub(crate) rope_base: Option<f64>,
    /// A plain or a gated MLP.
    pub(crate) mlp: Option<MlpKind>,
    /// The MLP's activation.
    pub(crate) activation: Option<Activation>,
    /// Whether projections and LayerNorms have biases.
    pub(crate) bias: Option<bool>,
    /// Whether the head shares the embedding's weights.
    pub(crate) tied_head: Option<bool>,
    /// The vocabulary is padded to a multiple of this; 128 unless set.
    #[schemars(range(min = 1, max = MAX))]
    pub(crate) vocab_multiple: Option<usize>,
}

impl Parameters {
    /// The other parameters that shape a fresh model, and whether each is set.
    pub(crate) fn of_a_fresh_model(&self) -> Vec<(&'static str, bool)> {
        macro_rules! named {
            ($($field:ident),*) => { vec![$((stringify!($field), self.$field.is_some())),*] };
        }
        named![
            size,
            style,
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

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PositionKind {
    Learned,
    Rope,
}
