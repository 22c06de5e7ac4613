//! Inputs, readers, tokenizers, pictures and batches. This crate knows no tensors.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod batch;
mod cache;
pub mod confinement;
mod conversation;
mod corpus;
mod dataset;
mod detokenizer;
pub mod digest;
mod division;
pub mod export;
mod extents;
mod faults;
pub mod files;
pub mod hub;
pub mod inputs;
mod late_faults;
pub mod layout;
mod ledger;
mod order;
mod pairs;
mod permutation;
pub mod picture;
mod prepared;
mod preview;
pub mod probes;
mod progress;
mod reading;
mod records;
mod stream;
mod table;
pub mod text;
mod tokenizer;
mod tokenizer_files;
mod unknown_tokens;
mod word_cache;

pub use batch::{Question, Sample, prefetch};
pub use cache::{Area, Cache, Usage};
pub use conversation::{Chat, energon};
pub use dataset::{Dataset, HeldOut};
pub use detokenizer::Detokenizer;
pub use extents::Extent;
pub use ledger::Ledger;
pub use pairs::SourceCodec;
pub use prepared::{Prepared, data_inputs, read_json, read_plan};
pub use preview::{Passage, Preview};
pub use progress::{Amount, Progress, Silent};
use reading::Reading;
pub use stream::TrainingStream;
pub use table::ColumnCoder;
pub use tokenizer::TextCodec;
pub use tokenizer_files::tokenizer_files;

/// The machine's side of any work on inputs.
#[derive(Clone, Copy)]
pub struct Environment<'a> {
    pub cache: &'a Cache,
    pub progress: &'a dyn Progress,
}
