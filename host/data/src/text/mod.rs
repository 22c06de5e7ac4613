//! Reading text, JSON records and CSV, as people save them.

mod file;
mod input;
mod lines;
mod records;
mod rows;

pub use file::{Layout, TextFile, decode, encoding_named};
pub(crate) use input::TextInput;
pub use lines::Lines;
pub use records::{Record, Records};
pub use rows::{Row, Rows};
