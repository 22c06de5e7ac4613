//! A plan's validation and overrides, and what follows from it by arithmetic alone. It does no I/O.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod document;
pub mod estimate;
pub mod identity;
pub mod optimizer_state;
pub mod overrides;
pub mod random;
pub mod rate;
pub mod split;
pub mod tensor_map;
mod validate;

use std::sync::LazyLock;

pub use document::from_json;
pub use recipec_graph::{Graph, PictureLayout, Rows, lower, nf4, oversized, parameters};
pub use recipec_schema::schema::Plan;
pub use recipec_schema::{
    Code, FORMAT, Problem, Problems, Result, Severity, cells, exchange, json, schema, wording,
};
pub use validate::check_forms;

/// The JSON Schema of a plan.
pub fn json_schema() -> &'static serde_json::Value {
    static SCHEMA: LazyLock<serde_json::Value> = LazyLock::new(json::schema_of::<Plan>);
    &SCHEMA
}

/// What says how a file is read: its ending in lower case, before any for compression.
pub fn file_ending(name: &str) -> String {
    let name = name.to_lowercase();
    let plain = name.trim_end_matches(".gz").trim_end_matches(".zst");
    plain.rsplit_once('.').map_or("", |(_, ending)| ending).to_owned()
}
