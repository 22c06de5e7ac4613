//! Models assembled from the building blocks of a plan, and their weights on disk. No model
//! family is named here.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod attention;
mod block;
mod cache;
mod connector;
mod experts;
mod mlp;
mod network;
mod positions;
mod rows;
mod stack;
pub mod stored;
pub mod tensor_file;
mod vision;
mod visits;
mod weights;

pub use cache::KvCache;
pub use experts::Balance;
pub use network::{Learning, Losses, Network};
pub use visits::{Host, Resident, Visit};
pub use weights::{Weights, initial_value};
