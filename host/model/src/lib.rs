//! Models assembled from the building blocks of a plan. No model family is named here.

mod block;
mod cache;
mod decoder;
mod rows;
mod weights;

pub use cache::KvCache;
pub use decoder::{Decoder, Learning, Sequence};
pub use weights::{Weights, initial_value};
