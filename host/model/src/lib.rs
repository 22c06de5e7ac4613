//! Runs a model's lowered graph on a batch. No model family is named here.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod batch;
mod cache;
mod executor;
mod frozen_tower;
mod head;
mod modules;
mod network;
mod pictures;
mod positions;
mod sequences;
mod shared_prefixes;
mod tiles;
mod visits;
mod weights;

pub use batch::Training;
pub use cache::KvCache;
pub use head::{Head, Logits};
pub use network::Network;
pub use recipec_ops::Balance;
pub use visits::{Host, Resident, Visit};
pub use weights::{Weights, initial_value};
