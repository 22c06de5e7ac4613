//! Which rows of a batch's tiles go to which of its tokens.

use std::ops::Range;

use recipec_data::Sample;
use recipec_graph::PictureLayout;

use crate::sequences::Sequences;
use crate::tiles::Tiles;

#[derive(Default)]
pub(crate) struct PictureRows {
    /// The rows of the tiles that reach the connector, square by square.
    pub features: Vec<u32>,
    /// How much of each one's patch is picture.
    filled: Vec<f32>,
    /// The token that each square goes to.
    pub tokens: Vec<u32>,
    /// Of each of those.
    squares: Vec<Square>,
    /// The tokens that end a picture's lines.
    pub line_ends: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Square {
    tile: usize,
    line: u32,
    column: u32,
}

/// The positions in a tile that reach the connector, with those that it merges next to each other.
fn by_square(layout: PictureLayout, positions: usize, columns: usize) -> Vec<usize> {
    let (merge, dropped) = (layout.merge, usize::from(layout.drop_first));
    let mut order = Vec::from_iter(0..positions - dropped);
    order.sort_by_key(|place| (place / columns / merge, place % columns / merge));
    order.into_iter().map(|place| place + dropped).collect()
}

/// Each square of these tiles, with the row and the position of each of its patches.
fn squares(
    layout: PictureLayout,
    tiles: &Tiles,
    own: Range<usize>,
) -> (Vec<Square>, Vec<[usize; 2]>) {
    let (mut squares, mut patches) = (Vec::new(), Vec::new());
    for tile in own {
        let (positions, columns) = (tiles.positions_in(tile), tiles.grids[tile][1]);
        let mut rows = vec![0; positions.len()];
        for (row, &position) in tiles.sequences.each[tile].queries.clone().zip(positions) {
            rows[position as usize] = row;
        }
        let order = by_square(layout, positions.len(), columns);
        let across = (columns / layout.merge) as u32;
        let count = (order.len() / layout.merge.pow(2)) as u32;
        squares.extend((0..count).map(|n| Square { tile, line: n / across, column: n % across }));
        patches.extend(order.into_iter().map(|position| [rows[position], position]));
    }
    (squares, patches)
}

impl PictureRows {
    pub fn new(layout: PictureLayout, tiles: &Tiles, samples: &[Sample]) -> Self {
        let mut rows = Self::default();
        let square_size = layout.merge.pow(2);
        let (mut first_tile, mut first_token) = (0, 0);
        for sample in samples {
            let (squares, patches) =
                squares(layout, tiles, first_tile..first_tile + sample.tiles.len());
            for (number, position) in sample.image_positions.iter().enumerate() {
                let token = (first_token + position) as u32;
                let Some(square) = sample.image_rows[number].map(|row| row as usize) else {
                    rows.line_ends.push(token);
                    continue;
                };
                let shares = &sample.tiles[squares[square].tile - first_tile].filled;
                for &[row, position] in &patches[square * square_size..][..square_size] {
                    let patch = position.saturating_sub(layout.class_token.into());
                    rows.features.push(row as u32);
                    rows.filled.push(shares.get(patch).copied().unwrap_or(1.0));
                }
                rows.tokens.push(token);
                rows.squares.push(squares[square]);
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

    /// The runs of pictures' tokens within each of the `sequences`.
    pub fn blocks(&self, sequences: &Sequences) -> Vec<Range<usize>> {
        let starts = |row: u32| {
            sequences.each.binary_search_by_key(&(row as usize), |own| own.queries.start).is_ok()
        };
        let is_one_run = |&a: &u32, &b: &u32| a + 1 == b && !starts(b);
        self.tokens
            .chunk_by(is_one_run)
            .map(|run| run[0] as usize..run[0] as usize + run.len())
            .collect()
    }

    /// Each token's time, line and column, where each sequence goes on from its start. A picture
    /// takes one moment, and the text after it goes on from its largest number.
    pub fn coordinates(&self, sequences: &Sequences, starts: &[u32]) -> [Vec<u32>; 3] {
        let mut squares = self.tokens.iter().zip(&self.squares).peekable();
        let mut axes: [Vec<u32>; 3] = Default::default();
        for (sequence, &start) in sequences.each.iter().zip(starts) {
            let (mut next, mut time, mut last_tile) = (start, start, None);
            for token in sequence.queries.clone() {
                let square =
                    squares.next_if(|(own, _)| **own as usize == token).map(|(_, square)| square);
                let tile = square.map(|square| square.tile);
                if tile.is_none() || tile != last_tile {
                    time = next;
                }
                let offsets = square.map_or([0; 3], |square| [0, square.line, square.column]);
                for (axis, offset) in axes.iter_mut().zip(offsets) {
                    axis.push(time + offset);
                    next = next.max(time + offset + 1);
                }
                last_tile = tile;
            }
        }
        axes
    }
}
