//! Applies a processor's steps to a picture.

use image::imageops::{crop_imm, replace};
use image::{Rgb, RgbImage};
use recipec_plan::schema::{ImageProcessor, ImageStep, Resampling};

use super::sizes::size_after;
use super::{Size, Tiles, Tiling, best_grid, overlap, resize};
use crate::Tile;

pub(crate) fn tiles_of(
    processor: &ImageProcessor,
    mut picture: RgbImage,
    tiling: &Tiling,
) -> Tiles {
    let mut tiles = Vec::new();
    for step in &processor.steps {
        let size = size_after(step, picture.dimensions());
        picture = match *step {
            ImageStep::Resize(Resampling { filter, .. })
            | ImageStep::ShortestEdge(Resampling { filter, .. })
            | ImageStep::LongestEdge(Resampling { filter, .. })
            | ImageStep::WithinBudget { filter, .. }
            | ImageStep::FillBudget { filter, .. }
            | ImageStep::WithinSide { filter, .. } => resize(&picture, size, filter),
            ImageStep::OverlappingTiles(overlap) => {
                return overlap::tiles_of(processor, &overlap, &picture, tiling.line_len);
            }
            ImageStep::BestGrid { size: side, filter, .. } => {
                let grid = tiling.grid.unwrap_or((1, 1));
                let canvas = (grid.1 * side, grid.0 * side);
                let fitted = resize(&picture, best_grid::fitted(canvas, tiling.original), filter);
                tiles.push(resize(&picture, size, filter));
                tiles.extend(cut(&centred(&fitted, canvas, [0; 3], |spare| spare / 2), side));
                return Tiles {
                    tiles: tiles.iter().map(|tile| normalised(tile, processor)).collect(),
                    rows: best_grid::rows(grid, tiling.line_len, tiling.original).collect(),
                };
            }
            ImageStep::Pad { fill } => centred(&picture, size, fill, |spare| spare / 2),
            ImageStep::Crop { .. } => {
                centred(&picture, size, [0; 3], |spare| -(-spare).div_euclid(2))
            }
            ImageStep::Tile(tile) => {
                let grid = resize(&picture, size, tile.filter);
                if size != tiling.tile {
                    tiles.extend(cut(&grid, tile.size));
                }
                resize(&grid, tiling.tile, tile.filter)
            }
        };
    }
    Tiles {
        tiles: tiles.iter().chain([&picture]).map(|tile| normalised(tile, processor)).collect(),
        rows: (0..tiling.tiles() * tiling.tokens).map(Some).collect(),
    }
}

fn cut(picture: &RgbImage, side: u32) -> impl Iterator<Item = RgbImage> {
    let starts = move |length| (0..length).step_by(side as usize);
    starts(picture.height()).flat_map(move |top| {
        starts(picture.width()).map(move |left| crop_imm(picture, left, top, side, side).to_image())
    })
}

/// `offset` places the picture, given how much larger the canvas is.
fn centred(
    picture: &RgbImage,
    (width, height): Size,
    fill: [u8; 3],
    offset: fn(i64) -> i64,
) -> RgbImage {
    let mut canvas = RgbImage::from_pixel(width, height, Rgb(fill));
    let [left, top] = [(width, picture.width()), (height, picture.height())]
        .map(|(all, own)| offset(i64::from(all) - i64::from(own)));
    replace(&mut canvas, picture, left, top);
    canvas
}

fn normalised(tile: &RgbImage, processor: &ImageProcessor) -> Tile {
    let mut numbers = Vec::with_capacity(tile.len());
    for channel in 0..3 {
        let (mean, std) = (processor.mean[channel] as f32, processor.std[channel] as f32);
        let levels: [f32; 256] =
            std::array::from_fn(|level| ((level as f64 * processor.rescale) as f32 - mean) / std);
        numbers.extend(tile.pixels().map(|pixel| levels[usize::from(pixel[channel])]));
    }
    Tile { width: tile.width(), height: tile.height(), numbers, filled: Vec::new() }
}
