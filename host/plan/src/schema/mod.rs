//! Plan format 1, as Rust types. Their doc comments become the JSON Schema's descriptions.
//!
//! A default here is what an absent field means, for ever. The types skip unknown fields, as
//! guests must; the host refuses those by checking the JSON against the schema first.
//!
//! Enums are non-exhaustive only for guests: the host must not compile with a case unhandled.

mod blocks;
mod data;
mod inputs;
mod model;
mod optimizer;
mod positions;
mod processor;
mod readers;
mod settings;
mod source_settings;
mod table;
mod tokenizer;
mod vision;
mod weights;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use blocks::*;
pub use data::*;
pub use inputs::*;
pub use model::*;
pub use optimizer::*;
pub use positions::*;
pub use processor::*;
pub use readers::*;
pub use settings::*;
pub use source_settings::*;
pub use table::*;
pub use tokenizer::*;
pub use vision::*;
pub use weights::*;

/// Bounds every size, so that the product of two or three cannot overflow.
const MAX_SIZE: usize = 1 << 24;
const MAX_STEPS: u64 = 1 << 36;
/// Each is tried on every parameter.
const MAX_PATTERNS: usize = 1000;

/// Everything that a training run needs, as data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub struct Plan {
    /// The version of the plan format.
    pub format: u32,
    pub recipe: Provenance,
    /// The sources of each input.
    pub inputs: BTreeMap<String, Vec<Source>>,
    pub model: Model,
    pub data: Data,
    #[serde(default)]
    pub train: Train,
    #[serde(default)]
    pub optimizer: Optimizer,
    #[serde(default)]
    pub parallel: Parallel,
    #[serde(default)]
    pub eval: Eval,
    #[serde(default)]
    pub checkpoint: Checkpoint,
    /// The records that `data.on_bad_sample=skip` leaves out. It is only a record.
    #[serde(default)]
    pub skipped: Vec<Skipped>,
    /// What an export keeps of the model and the tokenizer that the plan starts from.
    #[serde(default)]
    pub source_settings: Option<SourceSettings>,
    /// Processors by id.
    #[serde(default)]
    pub processors: BTreeMap<String, Processor>,
    /// Tokenizers by id.
    pub tokenizers: BTreeMap<String, Tokenizer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Processor {
    /// Prepares pictures for the image encoder.
    Image(ImageProcessor),
}

/// The bad records of one kind in one source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub struct Skipped {
    /// The input that holds them.
    pub input: String,
    /// Which of its sources, counted from 0.
    pub source: usize,
    /// What is wrong with the first.
    pub reason: String,
    /// How many there are.
    pub count: u64,
    /// The file and line, or the shard and key, of the first 10,000.
    pub places: Vec<String>,
}

fn default_init_std() -> f64 {
    0.02
}

/// What made the plan. It has no effect on a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub struct Provenance {
    /// The recipe's name.
    pub name: String,
    /// The digest of the recipe component.
    pub digest: String,
    /// The recipe parameters that the user set.
    #[serde(default)]
    pub parameters: BTreeMap<String, serde_json::Value>,
    /// The digest of each plugin component that the recipe called.
    #[serde(default)]
    pub plugins: BTreeMap<String, String>,
}
