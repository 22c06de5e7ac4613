//! Tensors in files: checking pretrained weights from their headers, reading them one at a time, and
//! laying weights out for export. Numbers come and go as plain f32.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod bitsandbytes;
mod check;
mod fitting;
mod four_bit;
mod joining;
mod listing;
pub mod peft;
mod pickle;
mod places;
mod quantized;
mod quantizing;
mod reader;
pub mod tensor_file;

pub use check::{check, rows};
pub use fitting::fit_to_files;
pub use four_bit::FourBitMatrix;
pub use joining::{join_rows, lay_out};
pub use pickle::{OpenPickle, Pickle};
pub use quantizing::list_exceptions;
pub use reader::Reader;
