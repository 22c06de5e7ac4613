//! From an image file to the tiles that a model sees.

mod decode;
mod resize;
mod steps;

pub use decode::decode;
pub(crate) use decode::is_clipped;
pub use resize::resize;
pub(crate) use steps::{Grid, grid_of, tiles_of};
