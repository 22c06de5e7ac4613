//! Reading text and JSON records, as people save them.

mod file;
mod input;
mod records;

pub use file::{Layout, TextFile, decode, encoding_named};
pub(crate) use input::TextInput;
pub use records::{Record, Records};
