//! Overlapping tiles. Sizes are worked out in f32 and cut off, as Molmo does it.

use image::RgbImage;
use recipec_plan::schema::{ImageProcessor, Overlap};

use super::{Size, Tiles};
use crate::Tile;

/// The pixels that neighbours share, and those from one tile to the next.
fn margin_and_stride(overlap: &Overlap) -> (u32, u32) {
    let margin =
        overlap.margins[0].saturating_add(overlap.margins[1]).saturating_mul(overlap.patch_size);
    (margin, overlap.size.saturating_sub(margin))
}

/// The rows and columns that enlarge the picture least, or else shrink it least.
pub(super) fn grid_of(overlap: &Overlap, (width, height): Size) -> (u32, u32) {
    let (margin, stride) = margin_and_stride(overlap);
    let most = overlap.max_tiles;
    let mut grids: Vec<_> =
        (1..=most).flat_map(|rows| (1..=most / rows).map(move |columns| (rows, columns))).collect();
    grids.sort_by_key(|&(rows, columns)| (rows * columns, rows));
    let along = |tiles: u32, pixels: u32| (tiles * stride) as f32 / (pixels as f32 - margin as f32);
    let scale = |&(rows, columns): &(u32, u32)| along(rows, height).min(along(columns, width));
    let rank =
        |grid: &(u32, u32)| if scale(grid) >= 1.0 { (0, scale(grid)) } else { (1, -scale(grid)) };
    grids
        .into_iter()
        .reduce(|best, grid| if rank(&grid) < rank(&best) { grid } else { best })
        .unwrap_or((1, 1))
}

/// The lines and columns of rows that a grid gives the decoder, where a tile gives `side` a side.
/// Each is the tile that it comes from, and its place within that.
pub(super) fn kept_lines(overlap: &Overlap, tiles: u32, side: u32) -> Vec<(u32, u32)> {
    let merge = (overlap.size / overlap.patch_size / side.max(1)).max(1);
    let [before, after] = overlap.margins.map(|margin| margin / merge);
    let own = |tile: u32| {
        (if tile == 0 { 0 } else { before })..if tile + 1 == tiles {
            side
        } else {
            side.saturating_sub(after)
        }
    };
    (0..tiles).flat_map(|tile| own(tile).map(move |line| (tile, line))).collect()
}

/// For each new pixel, the first old one that it draws on, and the weights from there on.
fn taps(from: u32, to: u32) -> Vec<(usize, Vec<f32>)> {
    let step = from as f32 / to as f32;
    let tap = |index: u32| {
        let centre = step * (index as f32 + 0.5);
        let reach = step.max(1.0);
        let first = (centre - reach + 0.5) as usize;
        let end = ((centre + reach + 0.5) as usize).min(from as usize);
        let weights: Vec<_> = (first..end)
            .map(|at| (1.0 - ((at as f32 - centre + 0.5) / reach).abs()).max(0.0))
            .collect();
        let total: f32 = weights.iter().sum();
        (first, weights.into_iter().map(|weight| weight / total).collect())
    };
    (0..to).map(tap).collect()
}

fn fitted((width, height): Size, room: Size) -> Size {
    let scale = f32::min(room.0 as f32 / width as f32, room.1 as f32 / height as f32);
    let scaled = |old: u32, most: u32| ((old as f32 * scale) as u32).clamp(1, most);
    (scaled(width, room.0), scaled(height, room.1))
}

/// A picture that has been fitted into a larger area, and centred.
struct Canvas {
    /// Between 0 and 255.
    pixels: Vec<[f32; 3]>,
    size: Size,
    corner: Size,
}

impl Canvas {
    fn new(picture: &RgbImage, (width, height): Size) -> Self {
        let size = fitted(picture.dimensions(), (width, height));
        let mix = |weights: &[f32], pixels: &mut dyn Iterator<Item = [f32; 3]>| {
            pixels.zip(weights).fold([0.0; 3], |sums: [f32; 3], (pixel, weight)| {
                [0, 1, 2].map(|channel| sums[channel] + weight * pixel[channel])
            })
        };
        let across = taps(picture.width(), size.0);
        let rows = picture.as_raw().as_chunks::<3>().0.chunks(picture.width() as usize);
        let narrow: Vec<_> = rows
            .flat_map(|row| {
                across.iter().map(move |(first, weights)| {
                    mix(weights, &mut row[*first..].iter().map(|pixel| pixel.map(f32::from)))
                })
            })
            .collect();
        let mut pixels = Vec::new();
        for (first, weights) in taps(picture.height(), size.1) {
            let column = |x: usize| {
                mix(
                    &weights,
                    &mut narrow[first * size.0 as usize + x..]
                        .iter()
                        .step_by(size.0 as usize)
                        .copied(),
                )
            };
            pixels.extend((0..size.0 as usize).map(column));
        }
        Self { pixels, size, corner: ((width - size.0) / 2, (height - size.1) / 2) }
    }

    fn at(&self, x: u32, y: u32) -> Option<[f32; 3]> {
        let x = x.checked_sub(self.corner.0)?;
        let y = y.checked_sub(self.corner.1)?;
        (x < self.size.0 && y < self.size.1).then(|| self.pixels[(y * self.size.0 + x) as usize])
    }

    fn tile(&self, (left, top): Size, side: u32, processor: &ImageProcessor) -> Vec<f32> {
        let number = |index: u32| {
            let channel = (index / (side * side)) as usize;
            let value = self
                .at(left + index % side, top + index / side % side)
                .map_or(0.0, |pixel| pixel[channel].clamp(0.0, 255.0));
            (value * processor.rescale as f32 - processor.mean[channel] as f32)
                / processor.std[channel] as f32
        };
        (0..3 * side * side).map(number).collect()
    }

    fn filled(&self, (left, top): Size, overlap: &Overlap) -> Vec<f32> {
        let patch = overlap.patch_size;
        let patches = overlap.size / overlap.patch_size;
        let inside = |start: u32, corner: u32, size: u32| {
            (start + patch).min(corner + size).saturating_sub(start.max(corner))
        };
        let share = |index: u32| {
            let x = left + index % patches * patch;
            let y = top + index / patches * patch;
            (inside(x, self.corner.0, self.size.0) * inside(y, self.corner.1, self.size.1)) as f32
                / (patch * patch) as f32
        };
        (0..patches * patches).map(share).collect()
    }
}

/// `side` is the rows a side that one tile gives the decoder.
pub(super) fn tiles_of(
    processor: &ImageProcessor,
    overlap: &Overlap,
    picture: &RgbImage,
    side: u32,
) -> Tiles {
    let (rows, columns) = grid_of(overlap, picture.dimensions());
    let (margin, stride) = margin_and_stride(overlap);
    let canvas = Canvas::new(picture, (columns * stride + margin, rows * stride + margin));
    let corners =
        (0..rows * columns).map(|tile| (tile % columns * stride, tile / columns * stride));
    let whole =
        Canvas::new(picture, (overlap.size, overlap.size)).tile((0, 0), overlap.size, processor);
    let numbers = [whole]
        .into_iter()
        .chain(corners.clone().map(|corner| canvas.tile(corner, overlap.size, processor)));
    // Molmo was trained with each tile given the next one's padding, and the last marked throughout.
    let mut filled: Vec<_> = corners.map(|corner| canvas.filled(corner, overlap)).collect();
    filled.push(vec![-1.0; filled[0].len()]);

    let across = kept_lines(overlap, columns, side);
    let grid = kept_lines(overlap, rows, side).into_iter().flat_map(|(row, y)| {
        across.iter().map(move |(column, x)| ((1 + row * columns + column) * side + y) * side + x)
    });
    let tile =
        |(numbers, filled)| Tile { width: overlap.size, height: overlap.size, numbers, filled };
    Tiles {
        tiles: numbers.zip(filled).map(tile).collect(),
        rows: (0..side * side).chain(grid).map(Some).collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn grids_at_the_published_sizes_match_the_reference() {
        let overlap = Overlap::new(336, 14, [4, 4], 12);
        let cases: Vec<Value> = serde_json::from_str(include_str!(
            "../../../../tests/fixtures/families/molmo/expected/grids.json"
        ))
        .unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let size = ["width", "height"].map(|key| case[key].as_u64().unwrap() as u32).into();
            let (rows, columns) = grid_of(&overlap, size);
            let ours = json!([
                rows,
                columns,
                fitted(size, (224 * columns + 112, 224 * rows + 112)),
                fitted(size, (336, 336))
            ]);
            assert_eq!(
                ours,
                json!([case["rows"], case["columns"], case["resized"], case["whole"]]),
                "{size:?}"
            );
        }
    }
}
