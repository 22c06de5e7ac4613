//! Plan format 1, as Rust types. Their doc comments become the JSON Schema's descriptions.
//!
//! A default here is what an absent field means, for ever. The types of a model keep the fields
//! that they do not know; the host refuses those by checking the JSON against the schema first.
//!
//! Enums are non-exhaustive only for guests: the host must not compile with a case unhandled.

mod blocks;
mod builder;
mod data;
mod graph;
mod inputs;
mod layers;
mod model;
mod objective;
mod operations;
mod optimizer;
mod plan;
mod positions;
mod processor;
mod readers;
mod settings;
mod source_settings;
mod table;
mod tokenizer;
mod unknown;
mod vision;
mod weights;

pub use blocks::*;
pub use builder::*;
pub use data::*;
pub use graph::*;
pub use inputs::*;
pub use layers::*;
pub use model::*;
pub use objective::*;
pub use operations::*;
pub use optimizer::*;
pub use plan::*;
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
#[doc(hidden)]
pub const MAX_SIZE: usize = 1 << 24;
const MAX_STEPS: u64 = 1 << 36;
/// Each is tried on every parameter.
const MAX_PATTERNS: usize = 1000;

fn default_init_std() -> f64 {
    0.02
}

fn one<T: From<u8>>() -> T {
    1.into()
}
