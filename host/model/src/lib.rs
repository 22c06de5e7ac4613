//! Models assembled from the building blocks of a plan, and their weights on disk. No model
//! family is named here.

mod block;
mod cache;
mod decoder;
mod network;
mod rows;
pub mod stored;
pub mod tensor_file;
mod vision;
mod visits;
mod weights;

pub use cache::KvCache;
pub use network::{Learning, Network};
pub use visits::{Host, Resident, Visit};
pub use weights::{Weights, initial_value};
