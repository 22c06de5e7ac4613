//! Telling whoever holds the weights which block needs them next.

use candle_core::Result;

/// A block by its number in `ParameterSpec::block`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visit {
    Forward(usize),
    Backward(usize),
}

pub trait Host: Sync {
    /// Called before a block's work, and after all work of the block visited before. A pass skips
    /// the blocks that its batch has no use for.
    fn prepare(&self, visit: Visit) -> Result<()>;
}

/// For weights that are always there.
pub struct Resident;

impl Host for Resident {
    fn prepare(&self, _: Visit) -> Result<()> {
        Ok(())
    }
}
