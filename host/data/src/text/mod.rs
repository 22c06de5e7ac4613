//! Reading text, JSON records, CSV and Parquet, as people save them.

mod csv_rows;
mod decoding;
mod dialect;
mod file;
mod input;
mod json_records;
mod lines;
mod parquet;
mod record;
mod records;
mod rows;
mod table_rows;
mod totals;

pub use csv_rows::Row;
pub use decoding::decode;
pub(crate) use decoding::decompressed;
pub use file::{Layout, TextFile, TextSettings};
pub use input::TextInput;
pub use lines::Lines;
pub use record::Record;
pub(crate) use record::with_excerpt;
pub use records::Records;
pub use rows::Rows;
pub(crate) use rows::ragged;
pub use table_rows::TableRows;

const MAX_RECORD_BYTES: usize = 64 << 20;
