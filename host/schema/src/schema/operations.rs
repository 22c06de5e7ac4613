use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layers::{Activation, Attention, MAX_HEADS, Mlp, Norm, NormKind};
use super::positions::{Axis, RopeFactors, RopeScaling};
use super::unknown::is_default;
use super::{MAX_SIZE, one};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Operation {
    /// A projection. Inside a layer or a decoder it can have a LoRA adapter.
    Linear(Linear),
    /// LayerNorm or RMSNorm.
    Norm(Normalization),
    /// Multiplies each row by learned numbers, which start at 1.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Weight {
        /// As they are stored. With fewer numbers than a row, each is for a run, such as a head.
        #[schemars(length(min = 1, max = 4))]
        shape: Vec<usize>,
    },
    /// A function of each number.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Activation { function: Activation },
    /// The sum of two inputs.
    Add {},
    /// The product of two inputs, number by number.
    Multiply {},
    /// Multiplies by a constant.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Scale {
        #[schemars(range(min = -1e6, max = 1e6))]
        factor: f64,
    },
    /// Multiplies by a stored number, which starts at 1 and is never trained.
    StoredScale {},
    /// Keeps each number between two stored ones, `min` and `max`, which are never trained.
    Clamp {},
    /// Subtracts a stored row, `bias`, and multiplies by another, `scale`. They are never trained.
    Standardize {},
    /// Multiplies each row by 1 + `beta` × ln(1 + ⌊its position / `length`⌋).
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    ScaleByPosition {
        #[schemars(range(min = -1e3, max = 1e3))]
        beta: f64,
        #[schemars(range(min = 1, max = MAX_SIZE))]
        length: usize,
    },
    /// Zeroes numbers at random, in training.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Dropout {
        #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
        probability: f64,
    },
    /// Some columns of each head.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Slice {
        /// The first, counted from 0 within a head.
        #[schemars(range(max = MAX_SIZE))]
        start: usize,
        /// How many.
        #[schemars(range(min = 1, max = MAX_SIZE))]
        width: usize,
        /// The equal parts that a row is made of.
        #[serde(default = "one::<usize>")]
        #[schemars(range(min = 1, max = MAX_HEADS))]
        heads: usize,
    },
    /// Cuts a row into runs, and takes the one with this layer's number.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    LayerSlice {
        /// Of each run.
        #[schemars(range(min = 1, max = MAX_SIZE))]
        width: usize,
    },
    /// Lays copies of a row side by side.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Repeat {
        #[schemars(range(min = 1, max = MAX_SIZE))]
        times: usize,
    },
    /// In a decoder: each token's row of a table of its own. Its input only says which tokens.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Embedding {
        /// Of the table.
        #[schemars(range(min = 1, max = MAX_SIZE))]
        width: usize,
    },
    /// Lays its inputs side by side, head by head.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Join {
        /// The equal parts that each input's row is made of.
        #[serde(default = "one::<usize>")]
        #[schemars(range(min = 1, max = MAX_HEADS))]
        heads: usize,
    },
    /// Rotary positions.
    Rope(Rope),
    /// Takes queries, keys and values. A decoder's tokens see only those before them; all other
    /// rows see their whole sequence, tile or square.
    Attention(Heads),
    /// In a decoder: mixes each column with the same one of the tokens just before.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Convolution {
        /// The tokens that it mixes, its own included.
        #[schemars(range(min = 1, max = 64))]
        taps: usize,
        /// Whether it has a bias.
        #[serde(default)]
        bias: bool,
    },
    /// In a decoder: a decaying state for each head, written by keys and values and read by queries.
    /// It takes those three, and a step size for each head, before its softplus. That is Mamba-2. A
    /// fifth input, each write's strength before its sigmoid, makes it the gated delta rule.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Recurrence {
        /// Value heads.
        #[schemars(range(min = 1, max = MAX_HEADS))]
        heads: usize,
        /// Query and key heads. Neighbouring value heads share one.
        #[schemars(range(min = 1, max = MAX_HEADS))]
        key_heads: usize,
    },
    /// A router and MLPs, in a decoder's layer. The result is as wide as the input. A second input
    /// is the router's logits, which it then does not compute itself.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Experts {
        /// Its `experts` must be set.
        mlp: Mlp,
    },
    /// In a connector: lays the rows of each square side by side.
    Merge {},
    /// In a connector: the mean of the rows of each square.
    Mean {},
    /// In a connector: adds one learned row to patches that are all padding, and another to those
    /// that are partly so.
    MarkPadding {},
    /// What a later release has added. A guest hands it on as it came.
    #[doc(hidden)]
    #[serde(untagged)]
    #[schemars(skip)]
    Unknown(Value),
}

impl Operation {
    /// Sets its probability of dropout, if it has one.
    pub fn set_dropout(&mut self, new: f64) {
        match self {
            Self::Dropout { probability } => *probability = new,
            Self::Attention(heads) => heads.dropout = new,
            Self::Experts { mlp } if mlp.dropout > 0.0 => mlp.dropout = new,
            Self::Unknown(op) if op["dropout"].is_number() => op["dropout"] = new.into(),
            _ => {}
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Linear {
    /// The width of the result.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub outputs: usize,
    /// Whether it has a bias.
    #[serde(default)]
    pub bias: bool,
    /// Whether it ends a branch. Fresh weights are then smaller, by √(2 × layers).
    #[serde(default)]
    pub residual: bool,
    /// Whether LoRA and `quantize` leave it out, as for a projection that peft cannot adapt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub without_adapter: bool,
}

impl Linear {
    pub fn new(outputs: usize) -> Self {
        Self { outputs, bias: false, residual: false, without_adapter: false }
    }

    /// The projection that ends a branch.
    pub fn residual(width: usize) -> Self {
        Self { residual: true, ..Self::new(width) }
    }

    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    pub fn without_adapter(self) -> Self {
        Self { without_adapter: true, ..self }
    }
}

impl From<usize> for Linear {
    fn from(outputs: usize) -> Self {
        Self::new(outputs)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Normalization {
    pub norm: Norm,
    /// What the result is multiplied by: its weight, 1 plus its weight, or nothing.
    #[serde(default)]
    pub scale: NormScale,
    /// Norms each run of this many numbers, such as a head, with one weight for all; null for the row.
    #[serde(default)]
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub group: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum NormScale {
    #[default]
    Weight,
    OnePlusWeight,
    None,
}

impl Normalization {
    pub fn rms(eps: f64) -> Self {
        Norm::new(NormKind::Rms, eps).into()
    }

    /// LayerNorm without a bias.
    pub fn layer(eps: f64) -> Self {
        Norm::new(NormKind::Layer, eps).into()
    }

    pub fn with_scale(self, scale: NormScale) -> Self {
        Self { scale, ..self }
    }

    pub fn per_head(self, head_dim: usize) -> Self {
        Self { group: Some(head_dim), ..self }
    }
}

impl From<Norm> for Normalization {
    fn from(norm: Norm) -> Self {
        Self { norm, scale: NormScale::Weight, group: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rope {
    /// The width of one head.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub head_dim: usize,
    /// How many of a head's first numbers turn; null for all.
    #[serde(default)]
    #[schemars(range(min = 2, max = MAX_SIZE))]
    pub rotary_dim: Option<usize>,
    /// Whether neighbours are paired, instead of the two halves.
    #[serde(default)]
    pub interleaved: bool,
    /// The base of the wavelengths; null for the base, scaling and factors of the part's `positions`.
    #[serde(default)]
    #[schemars(range(min = 1, max = 1e30))]
    pub base: Option<f64>,
    /// Goes with a `base` of its own.
    #[serde(default)]
    pub scaling: Option<RopeScaling>,
    /// Go with a `base` of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub factors: Option<RopeFactors>,
    /// In an image encoder: whether each pair that turns goes by the patch's row or its column.
    #[serde(default, skip_serializing_if = "is_default")]
    pub axes: Vec<Axis>,
}

impl Rope {
    /// As the part's `positions` say.
    pub fn new(head_dim: usize) -> Self {
        Self {
            head_dim,
            rotary_dim: None,
            interleaved: false,
            base: None,
            scaling: None,
            factors: None,
            axes: Vec::new(),
        }
    }

    /// For an image encoder, from the axis and the frequency of each of a head's pairs.
    pub fn axial(pairs: impl IntoIterator<Item = (Axis, f64)>) -> Self {
        let (axes, frequencies): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let plain = Self::new(2 * axes.len()).with_base(1.0, None);
        Self { axes, factors: Some(RopeFactors::new(frequencies, 1.0)), ..plain }
    }

    pub fn with_base(self, base: f64, scaling: Option<RopeScaling>) -> Self {
        Self { base: Some(base), scaling, ..self }
    }

    pub fn partial(self, rotary_dim: usize) -> Self {
        Self { rotary_dim: Some(rotary_dim), ..self }
    }

    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }
}

/// Attention without its projections.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Heads {
    /// Query heads.
    #[schemars(range(min = 1, max = MAX_HEADS))]
    pub heads: usize,
    /// Key and value heads. Those of the keys are as wide as the queries'.
    #[schemars(range(min = 1, max = MAX_HEADS))]
    pub kv_heads: usize,
    /// How many tokens a token sees, itself included; null for all before it. In an image encoder,
    /// the side of the squares of patches that see each other.
    #[serde(default)]
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub window: Option<usize>,
    /// Multiplies the scores; null for 1 / √(a head's width).
    #[serde(default)]
    #[schemars(range(max = 1e6), extend("exclusiveMinimum" = 0))]
    pub scale: Option<f64>,
    /// Dropout on the attention weights.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// Whether the part's `relative` positions are added to the scores.
    #[serde(default)]
    pub relative_bias: bool,
    /// Turns each score x into softcap × tanh(x / softcap); null for none.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1e-3, max = 1e3))]
    pub softcap: Option<f64>,
    /// Whether each head has a learned score that takes part in the softmax, without a value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sinks: bool,
}

impl Heads {
    pub fn new(heads: usize, kv_heads: usize) -> Self {
        Self {
            heads,
            kv_heads,
            window: None,
            scale: None,
            dropout: 0.0,
            relative_bias: false,
            softcap: None,
            sinks: false,
        }
    }

    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    pub fn with_scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

impl From<&Attention> for Heads {
    fn from(attention: &Attention) -> Self {
        let Attention { heads, kv_heads, window, scale, dropout, .. } = *attention;
        Self { window, scale, dropout, ..Self::new(heads, kv_heads) }
    }
}
