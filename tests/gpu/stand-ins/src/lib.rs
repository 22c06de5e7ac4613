//! Stand-ins for the CUDA driver, cuBLAS, cuRAND and NCCL, on which the unmodified CUDA build runs
//! without a GPU. `scripts/with-stand-ins` links them and puts them on the loader's path.
//!
//! They are stricter than hardware. Whatever they object to is a line on standard error that
//! starts with `stand-in:`, as well as the status that the real library would give.
#![allow(unsafe_code)]

mod api;
mod communicator;
mod error;
mod gpu;
mod image;
mod injection;
mod machine;
mod memory;
mod ptx;
mod streams;
mod tally;
#[cfg(test)]
mod tests;
