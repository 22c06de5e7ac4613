//! Strict reading, checking and stable printing of JSON.

mod non_finite;
mod parse;
mod print;
mod schema;
mod shape;

pub use non_finite::{tagging_non_finite, without_non_finite};
pub use parse::parse;
pub use print::pretty;
pub use schema::schema_of;
pub use shape::{allows, check, choices};

/// The dotted path of `key` inside `parent`.
pub fn child_path(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") }
}
