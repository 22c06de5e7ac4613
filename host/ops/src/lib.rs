//! A small tape of coarse ops over untracked Candle tensors.
//!
//! Activations are matrices with one row for each token. The sequences of a batch lie one after
//! another, so nothing is padded. Each op has a portable form, built from plain Candle ops, which
//! is the oracle for its tuned form.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod backend;
mod byte_moments;
mod collectives;
pub mod comparison;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod dropout;
mod experts;
pub mod gpu;
mod grouped;
mod kernels;
mod portable;
mod profile;
mod recurrence;
mod rotation;
mod rounded;
mod stack;
mod tape;

pub use backend::{Backend, Op, is_out_of_memory};
pub use collectives::{Collective, Collectives, Pending, faulty_collective};
use cpu::TunedCpu;
pub use cpu::{FEW_ROWS, ISA_VARIABLE, Isa, release, restore};
pub use dropout::Dropout;
pub use experts::{Balance, Expert, Experts, Router, RouterCounts, RouterPass};
pub use grouped::{BalanceSlopes, GroupedKernels, Routed};
pub use kernels::{
    AdamState, AdamStep, Attended, AttentionGradients, AttentionShape, ByteAdamState, Factors,
    HeadLosses, Kernels, LossShape, SequenceRows, Teacher,
};
use portable::Portable;
pub use profile::Timings;
pub use recipec_graph::{Mask, Need};
pub use recurrence::{RecurrenceInputs, RecurrenceShape};
pub use rotation::Rotation;
pub use stack::Stack;
pub use tape::{Adapter, Layer, Parameter, Tape, Var};
