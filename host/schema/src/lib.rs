//! What the host and its guests exchange: the types of a plan, and diagnostics.
//!
//! Only [`schema`], [`exchange`], [`cells`] and [`Problem`] are a public interface, through `recipec-sdk`.

pub mod cells;
mod code;
pub mod exchange;
pub mod json;
mod problem;
pub mod schema;
mod whole;
pub mod wording;

pub use code::Code;
pub use problem::{Problem, Problems, Result, Severity};

/// The plan format that this release writes.
pub const FORMAT: u32 = 1;
