//! Files, their digests, the inputs that a plan pins, the cache and the hub. It does not know what a
//! file means.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod cache;
pub mod digest;
pub mod files;
pub mod hub;
pub mod inputs;
pub mod layout;
mod progress;

pub use cache::{Area, Blobs, Cache, Usage, cache_key};
pub use progress::{Amount, Progress, Silent, Task};

/// The machine's side of any work on inputs.
#[derive(Clone, Copy)]
pub struct Environment<'a> {
    pub cache: &'a Cache,
    pub progress: &'a dyn Progress,
}
