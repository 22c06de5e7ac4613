//! What `--set` can change, and the defaults of each size.

use recipec_recipe_common::{MAX, Pace, Shape, Sizes, Tuning};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// Text that is put before each source, such as "translate English to German: "; an earlier run's unless set.
    pub(crate) prefix: Option<String>,
    /// Defaults for the model, batch and rate; `mini` with data, `tiny` without.
    pub(crate) size: Option<Size>,
    /// The kinds of block; `transformer` unless set. Only `t5` can be exported.
    pub(crate) style: Option<Layout>,
    #[serde(flatten)]
    pub(crate) sizes: Sizes,
    /// The most ids of a tokenizer that is trained here; by `size` unless set.
    #[schemars(range(min = 300, max = 262_144))]
    pub(crate) vocab_size: Option<usize>,
    /// Whether one tokenizer is trained for both languages; yes unless set.
    pub(crate) shared_tokenizer: Option<bool>,
    /// The pairs of this many batches are sorted by length and dealt anew; 8 unless set.
    #[schemars(range(min = 1, max = 1024))]
    pub(crate) bucket_batches: Option<usize>,
    /// The most tokens in a source, and in a target.
    #[schemars(range(min = 1, max = MAX))]
    pub(crate) seq_len: Option<usize>,
    /// Dropout; 0.1 with data, or as `model` says, unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub(crate) dropout: Option<f64>,
    #[serde(flatten)]
    pub(crate) tuning: Tuning,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    Transformer,
    T5,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Tiny,
    Mini,
    Small,
    Base,
}

pub struct Preset {
    pub(crate) shape: Shape,
    pub(crate) vocab_size: usize,
    pub(crate) seq_len: usize,
    pub(crate) pace: Pace,
}

impl Size {
    /// `base` is NeMo's default model.
    pub(crate) fn preset(self) -> Preset {
        let (layers, width, heads, vocab_size, seq_len, pace) = match self {
            Self::Tiny => (2, 64, 4, 1000, 256, Pace::steps(600, 32, 32, 3e-3)),
            Self::Mini => (3, 128, 4, 4000, 256, Pace::steps(3000, 32, 32, 2e-3)),
            Self::Small => (6, 512, 8, 32_000, 512, Pace::steps(100_000, 512, 64, 7e-4)),
            Self::Base => (12, 768, 12, 64_000, 512, Pace::steps(400_000, 512, 32, 4e-4)),
        };
        Preset { shape: Shape { layers, width, heads }, vocab_size, seq_len, pace }
    }
}
