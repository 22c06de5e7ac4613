//! From an image file to the tiles that a model sees.

mod best_grid;
mod decode;
mod overlap;
mod prompt;
mod resize;
mod sizes;
mod steps;

pub use decode::decode;
pub(crate) use decode::is_clipped;
pub(crate) use prompt::prompt_for;
pub use resize::resize;
pub(crate) use sizes::Tiling;
pub(crate) use steps::tiles_of;

/// A width and a height.
type Size = (u32, u32);

/// What the model gets of one picture.
pub(crate) struct Tiles {
    pub tiles: Vec<crate::Tile>,
    /// As a sample's `image_rows`.
    pub rows: Vec<Option<u32>>,
}
