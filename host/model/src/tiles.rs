//! The rows of a batch's tiles, and which patch each one is.

use std::sync::Arc;

use recipec_data::{Sample, Tile};
use recipec_graph::{PictureLayout, Rows};
use recipec_ops::SequenceRows;
use recipec_plan::random::Key;

use crate::sequences::{Sequences, ranges};

/// Each tile is a sequence, whose positions are its patches' numbers in reading order, after any
/// class token. With windows, its rows come window by window.
#[derive(Default)]
pub(crate) struct Tiles {
    pub sequences: Sequences,
    /// Each tile's lines and columns of patches.
    pub grids: Vec<[usize; 2]>,
    pub windows: Vec<SequenceRows>,
    class_tokens: usize,
}

fn tiles_of(samples: &[Sample]) -> impl Iterator<Item = &Tile> {
    samples.iter().flat_map(|sample| &sample.tiles)
}

impl Tiles {
    pub fn new(
        layout: PictureLayout,
        window: Option<usize>,
        samples: &[Sample],
        keys: Option<&[Key]>,
    ) -> Self {
        let of_tiles = |(&key, sample): (&Key, &Sample)| {
            (0..sample.tiles.len() as u64).map(move |tile| key.named("tile").with(tile))
        };
        let keys = keys.map(|keys| Vec::from_iter(keys.iter().zip(samples).flat_map(of_tiles)));
        let length = |tile: &Tile| layout.count_in(Rows::Tiles, (tile.width, tile.height));
        let grid =
            |tile: &Tile| [tile.height, tile.width].map(|side| side as usize / layout.patch_size);
        let mut tiles = Self {
            sequences: Sequences::whole(
                &Vec::from_iter(tiles_of(samples).map(length)),
                keys.as_deref(),
            ),
            grids: tiles_of(samples).map(grid).collect(),
            windows: Vec::new(),
            class_tokens: layout.class_token.into(),
        };
        window.into_iter().for_each(|side| tiles.order_by_windows(side));
        tiles
    }

    fn order_by_windows(&mut self, side: usize) {
        let mut lengths = Vec::new();
        for (rows, &[_, columns]) in self.sequences.each.iter().zip(&self.grids) {
            let window =
                |&patch: &u32| (patch as usize / columns / side, patch as usize % columns / side);
            let patches = &mut self.sequences.positions[rows.queries.clone()];
            patches.sort_by_key(window);
            lengths.extend(patches.chunk_by(|a, b| window(a) == window(b)).map(<[u32]>::len));
        }
        self.windows = ranges(&lengths)
            .map(|rows| SequenceRows { queries: rows.clone(), keys: rows })
            .collect();
    }

    /// The random keys of all rows but the class tokens.
    pub fn patch_keys(&self) -> Option<Arc<[Key]>> {
        let patches = self
            .sequences
            .each
            .iter()
            .flat_map(|rows| rows.queries.clone().skip(self.class_tokens));
        self.sequences.keys_of(&Vec::from_iter(patches.map(|row| row as u32)))
    }

    /// Those of a tile's rows.
    pub fn positions_in(&self, tile: usize) -> &[u32] {
        &self.sequences.positions[self.sequences.each[tile].queries.clone()]
    }

    /// For each row, its tile's grid, and its line and column in that.
    fn places(&self) -> impl Iterator<Item = ([usize; 2], [usize; 2])> {
        self.grids.iter().enumerate().flat_map(move |(tile, &grid)| {
            self.positions_in(tile).iter().map(move |&position| {
                let patch = (position as usize).saturating_sub(self.class_tokens);
                (grid, [patch / grid[1], patch % grid[1]])
            })
        })
    }

    /// Each row's line, and each row's column.
    pub fn coordinates(&self) -> [Vec<u32>; 2] {
        self.places().map(|(_, [line, column])| (line as u32, column as u32)).unzip().into()
    }

    /// For each of the four corners around a patch in a table of `side` by `side`: its rows and weights.
    pub fn corners(&self, side: usize) -> [(Vec<u32>, Vec<f32>); 4] {
        let tap = |place: usize, count: usize, step: usize| {
            let exact = (place * (side - 1)) as f32 / (count - 1).max(1) as f32;
            let weight = if step == 0 { 1.0 - exact.fract() } else { exact.fract() };
            ((exact as usize + step).min(side - 1), weight)
        };
        [[0, 0], [0, 1], [1, 0], [1, 1]].map(|steps| {
            let corner = |(grid, place): ([usize; 2], [usize; 2])| {
                let [line, column] = [0, 1].map(|axis| tap(place[axis], grid[axis], steps[axis]));
                ((line.0 * side + column.0) as u32, line.1 * column.1)
            };
            self.places().map(corner).unzip()
        })
    }

    /// For each tile row 0, and then its patches, which follow that row.
    pub fn with_class_token(&self) -> Vec<u32> {
        let patches = Vec::from_iter(self.grids.iter().map(|[lines, columns]| lines * columns));
        ranges(&patches)
            .flat_map(|rows| [0].into_iter().chain(rows.map(|row| row as u32 + 1)))
            .collect()
    }

    /// A row for each patch, in the order of the patch embedding's weight.
    pub fn pixels(&self, layout: PictureLayout, samples: &[Sample]) -> Vec<f32> {
        let side = layout.patch_size;
        let mut numbers =
            Vec::with_capacity(self.sequences.rows() * 3 * layout.frames * side * side);
        for (number, tile) in tiles_of(samples).enumerate() {
            let (width, columns) = (tile.width as usize, self.grids[number][1]);
            let plane = tile.numbers.len() / 3;
            for &position in &self.positions_in(number)[self.class_tokens..] {
                let patch = position as usize - self.class_tokens;
                let corner = (patch / columns * width + patch % columns) * side;
                let lines = (0..side).map(|line| corner + line * width);
                if layout.channels_last {
                    for place in lines.flat_map(|start| start..start + side) {
                        numbers
                            .extend([0, 1, 2].map(|channel| tile.numbers[channel * plane + place]));
                    }
                    continue;
                }
                for frame in 0..3 * layout.frames {
                    let channel = &tile.numbers[frame / layout.frames * plane..];
                    lines
                        .clone()
                        .for_each(|start| numbers.extend_from_slice(&channel[start..][..side]));
                }
            }
        }
        numbers
    }
}
