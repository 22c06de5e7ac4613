//! The plan format: its schema, diagnostics and validation, and what follows from a plan by
//! arithmetic alone. This crate does no I/O, and guests link it too.
//!
//! Only [`schema`], [`exchange`], [`cells`] and [`Problem`] are a public interface, through `recipec-sdk`.

pub mod cells;
mod code;
mod document;
pub mod estimate;
pub mod exchange;
pub mod identity;
pub mod json;
pub mod overrides;
pub mod parameters;
mod problem;
pub mod random;
pub mod rate;
pub mod schema;
pub mod split;
pub mod tensor_map;
mod validate;
pub mod wording;

pub use code::Code;
pub use document::{FORMAT, json_schema, schema_of};
pub use problem::{Problem, Problems, Result, Severity};
pub use schema::Plan;
pub use validate::oversized;

/// What says how a file is read: its ending in lower case, before any for compression.
pub fn file_ending(name: &str) -> String {
    let name = name.to_lowercase();
    let plain = name.trim_end_matches(".gz").trim_end_matches(".zst");
    plain.rsplit_once('.').map_or("", |(_, ending)| ending).to_owned()
}
