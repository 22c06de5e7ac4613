//! Which rows of a batch's tiles go to which of its tokens.

use recipec_data::Sample;
use recipec_graph::{PictureLayout, Rows};

#[derive(Default)]
pub(crate) struct PictureRows {
    /// The rows of the tiles that reach the connector, square by square.
    pub features: Vec<u32>,
    /// How much of each one's patch is picture.
    filled: Vec<f32>,
    /// The token that each square goes to.
    pub tokens: Vec<u32>,
}

impl PictureRows {
    pub fn new(layout: PictureLayout, samples: &[Sample]) -> Self {
        let mut rows = Self::default();
        if samples.iter().all(|sample| sample.tiles.is_empty()) {
            return rows;
        }
        let by_square = rows_by_square(layout);
        let square_size = layout.merge.pow(2);
        let tile_size = layout.count(Rows::Tiles);
        let (mut first_tile, mut first_token) = (0, 0);
        for sample in samples {
            for (number, position) in sample.image_positions.iter().enumerate() {
                let square = sample.image_rows.get(number).map_or(number, |&row| row as usize);
                let tile = square * square_size / by_square.len();
                let start = square * square_size % by_square.len();
                for &row in &by_square[start..start + square_size] {
                    let patch = row.saturating_sub(layout.class_token.into());
                    rows.features.push(((first_tile + tile) * tile_size + row) as u32);
                    rows.filled.push(sample.filled.get(tile).map_or(1.0, |shares| shares[patch]));
                }
                rows.tokens.push((first_token + position) as u32);
            }
            first_tile += sample.tiles.len();
            first_token += sample.tokens.len();
        }
        rows
    }

    /// Each feature that holds padding, and whether it holds some picture too.
    pub fn padded(&self) -> impl Iterator<Item = (u32, bool)> {
        let shares = (0..).zip(&self.filled);
        shares.filter(|(_, share)| **share < 1.0).map(|(row, share)| (row, *share != 0.0))
    }
}

/// The rows of a tile that reach the connector, with those that it merges next to each other.
fn rows_by_square(layout: PictureLayout) -> Vec<usize> {
    let (side, merge) = (layout.patches_per_side(), layout.merge);
    let mut rows = Vec::from_iter(0..layout.count(Rows::Features));
    rows.sort_by_key(|row| (row / side / merge, row % side / merge));
    rows.into_iter().map(|row| row + usize::from(layout.drop_first)).collect()
}

/// A row for each patch, in the order of the patch embedding's weight.
pub(crate) fn cut_patches(layout: PictureLayout, samples: &[Sample]) -> Vec<f32> {
    let PictureLayout { image_size: size, patch_size: patch, .. } = layout;
    let side = layout.patches_per_side();
    let mut numbers = Vec::new();
    for tile in samples.iter().flat_map(|sample| &sample.tiles) {
        for index in 0..side * side {
            let corner = index / side * patch * size + index % side * patch;
            if layout.channels_last {
                for pixel in 0..patch * patch {
                    let place = corner + pixel / patch * size + pixel % patch;
                    numbers.extend([0, 1, 2].map(|channel| tile[channel * size * size + place]));
                }
                continue;
            }
            for line in 0..3 * patch {
                let start = corner + (line / patch * size + line % patch) * size;
                numbers.extend_from_slice(&tile[start..start + patch]);
            }
        }
    }
    numbers
}
