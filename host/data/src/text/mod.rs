//! Reading text, JSON records, CSV and Parquet, as people save them.

mod dialect;
mod file;
mod input;
mod json_records;
mod lines;
mod parquet;
mod record;
mod records;
mod rows;

pub use file::{Layout, TextFile, decode, encoding_named};
pub(crate) use input::TextInput;
pub use lines::Lines;
pub use record::Record;
pub(crate) use record::with_excerpt;
pub use records::Records;
pub(crate) use rows::ragged;
pub use rows::{Row, Rows};

const MAX_RECORD_BYTES: usize = 64 << 20;
