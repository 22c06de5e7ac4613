//! A small tape of coarse ops over untracked Candle tensors.
//!
//! Activations are matrices with one row for each token. The sequences of a batch lie one after
//! another, so nothing is padded. Each op has a portable form, built from plain Candle ops, which
//! is the oracle for its tuned form.

mod cpu;
mod dropout;
mod kernels;
mod portable;
mod rotation;
mod tape;

pub use cpu::TunedCpu;
pub use dropout::Dropout;
pub use kernels::{AdamState, AdamStep, AttentionShape, Kernels, LossShape, Reach, SequenceRows};
pub use portable::Portable;
pub use rotation::Rotation;
pub use tape::{Layer, Parameter, Tape, Var};
