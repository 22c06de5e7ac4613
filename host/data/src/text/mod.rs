//! Reading text and JSON records, as people save them.

mod file;
mod records;

pub use file::{Layout, TextFile, decode, encoding_named};
pub use records::{Record, Records};
