//! Inputs, readers, tokenizers and batches. This crate knows no tensors.

mod batch;
mod cache;
mod corpus;
mod dataset;
pub mod digest;
mod faults;
pub mod files;
pub mod inputs;
mod permutation;
mod prepared;
mod progress;
pub mod text;
mod tokenizer;

pub use batch::{Sample, prefetch};
pub use cache::Cache;
pub use corpus::corpus_files;
pub use dataset::{Dataset, HeldOut, TrainingStream};
pub use prepared::{Prepared, read_json, read_plan};
pub use progress::{Progress, Silent};
pub use tokenizer::{Detokenizer, TextCodec};
