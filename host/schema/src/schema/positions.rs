use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unknown::is_default;
use super::{MAX_SIZE, one};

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
        #[serde(default, skip_serializing_if = "is_default")]
        factors: Option<RopeFactors>,
    },
    /// A trained bias on attention scores, for each head and each bucket of distances. Near
    /// distances have a bucket each, and far ones share theirs on a logarithmic scale.
    #[cfg_attr(target_family = "wasm", non_exhaustive)]
    Relative {
        /// An encoder uses half of them for each direction.
        #[schemars(range(min = 4, max = 4096))]
        buckets: usize,
        /// Farther distances all fall in the last bucket.
        #[schemars(range(min = 1, max = MAX_SIZE))]
        max_distance: usize,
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

/// What the angle of a pair of numbers grows with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Axis {
    Time,
    Row,
    Column,
}

/// Changes each pair of numbers by itself, as YaRN and LongRoPE do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RopeFactors {
    /// Multiplies the frequency of each pair that turns.
    #[schemars(inner(range(min = 0, max = 1e6)))]
    pub frequencies: Vec<f64>,
    #[serde(default)]
    pub long: Option<LongRope>,
    /// Multiplies the numbers that turn.
    #[serde(default = "one::<f64>")]
    #[schemars(range(max = 1e3), extend("exclusiveMinimum" = 0))]
    pub magnitude: f64,
}

/// Other factors, for all the tokens of a long sequence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LongRope {
    /// A sequence with more tokens than this is long.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub beyond: usize,
    /// As the usual `frequencies`.
    #[schemars(inner(range(min = 0, max = 1e6)))]
    pub frequencies: Vec<f64>,
}

impl RopeFactors {
    pub fn new(frequencies: Vec<f64>, magnitude: f64) -> Self {
        Self { frequencies, long: None, magnitude }
    }

    pub fn with_long(self, beyond: usize, frequencies: Vec<f64>) -> Self {
        Self { long: Some(LongRope { beyond, frequencies }), ..self }
    }
}

impl RopeScaling {
    pub fn new(factor: f64, shortest: f64, longest: f64) -> Self {
        Self { factor, shortest, longest }
    }

    /// Stretches every wavelength, since none is below 2π.
    pub fn linear(factor: f64) -> Self {
        Self::new(factor, 0.5, 1.0)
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
        Self::Rope { base, max_len, scaling, factors: None }
    }

    /// Other positions than rotary ones stay as they are.
    pub fn with_factors(mut self, new: Option<RopeFactors>) -> Self {
        if let Self::Rope { factors, .. } = &mut self {
            *factors = new;
        }
        self
    }

    pub fn relative(buckets: usize, max_distance: usize) -> Self {
        Self::Relative { buckets, max_distance }
    }

    pub fn max_len(&self) -> Option<usize> {
        match *self {
            Self::Learned { max_len } => Some(max_len),
            Self::Rope { max_len, .. } => max_len,
            Self::Relative { .. } => None,
        }
    }
}
