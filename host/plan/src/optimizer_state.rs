//! What an optimizer keeps between steps. Sharding, checkpoints and the estimates all follow it.

use crate::schema::{Optimizer, OptimizerKind};

/// The names of the f32 tensors that it has for each trained parameter, in that one's shape. They
/// start as zeros.
pub fn names(optimizer: &Optimizer) -> &'static [&'static str] {
    match optimizer.kind {
        OptimizerKind::Adamw => &["first_moment", "second_moment"],
    }
}
