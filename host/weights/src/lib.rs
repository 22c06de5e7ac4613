//! Tensors in files: checking pretrained weights from their headers, reading them one at a time, and
//! laying weights out for export. Numbers come and go as plain f32.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod check;
mod fitting;
mod joining;
mod listing;
mod pickle;
mod quantized;
mod reader;
pub mod tensor_file;

pub use check::{check, rows};
pub use fitting::fit_to_files;
pub use joining::{join_rows, lay_out};
pub use pickle::{OpenPickle, Pickle};
pub use reader::Reader;
