use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MAX_SIZE;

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
        Self::Rope { base, max_len, scaling }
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
