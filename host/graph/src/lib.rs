//! Lowers a model's description to one graph. The listing of parameters, validation, the estimates,
//! the check at start-up and execution all walk that graph. It knows no I/O and no tensors.
//!
//! It is internal to the `recipec` binary, and any release may change it.
#![doc(hidden)]

mod context;
mod costs;
mod fusion;
mod graph;
mod limits;
mod lists;
mod lowering;
mod need;
pub mod nf4;
mod node;
mod operations;
pub mod parameters;
mod pictures;
mod short_form;
mod stack;

pub use costs::{Activations, Flops, Load};
pub use graph::{Graph, LARGEST_GROUPED, Stage, Step};
pub use limits::oversized;
pub use lowering::lower;
pub use need::Need;
pub use node::{
    ActivationSettings, AttentionSettings, Index, Mask, Node, NormSettings, Op, RecurrenceSettings,
    RopeTable, Rows, ValueId,
};
pub use pictures::PictureLayout;
