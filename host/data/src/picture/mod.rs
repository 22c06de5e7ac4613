//! From an image file to the tiles that a model sees.

mod decode;
mod overlap;
mod resize;
mod steps;

pub use decode::decode;
pub(crate) use decode::is_clipped;
pub(crate) use overlap::kept_lines;
pub use resize::resize;
pub(crate) use steps::{Grid, grid_of, tiles_of};

/// What the model gets of one picture.
#[derive(Default)]
pub(crate) struct Tiles {
    /// Of each tile, by channel, row and column.
    pub numbers: Vec<Vec<f32>>,
    /// As in a `Sample`.
    pub filled: Vec<Vec<f32>>,
    pub rows: Vec<u32>,
}
