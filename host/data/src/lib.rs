//! Readers, tokenizers, pictures and batches. It knows no tensors.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod batch;
pub mod confinement;
mod conversation;
mod corpus;
mod dataset;
mod detokenizer;
mod division;
pub mod export;
mod faults;
pub mod hub_data;
mod ledger;
pub mod listing;
mod order;
mod pairs;
mod permutation;
pub mod picture;
mod prepared;
mod preview;
pub mod probes;
mod reading;
mod records;
mod stream;
mod table;
pub mod text;
mod tokenizer;
mod tokenizer_files;
mod tokenizer_json;
mod unknown_tokens;
mod word_cache;

pub use batch::{Completion, Question, Sample, Tile, Verdict, prefetch};
pub use conversation::{Before, Chat, Prompt, Prompts, energon};
pub use dataset::{Dataset, HeldOut, PreferenceBatch};
pub use detokenizer::Detokenizer;
pub use ledger::Ledger;
pub use pairs::SourceCodec;
pub use prepared::{Prepared, data_inputs, read_json, read_plan};
pub use preview::{Passage, Preview};
use reading::Reading;
pub use records::Extent;
pub use stream::TrainingStream;
pub use table::ColumnCoder;
pub use tokenizer::TextCodec;
pub use tokenizer_files::tokenizer_files;
pub use tokenizer_json::bytes_pipeline;
