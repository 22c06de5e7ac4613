//! A processor's steps. Sizes round as in transformers.

use image::imageops::{crop_imm, replace};
use image::{Rgb, RgbImage};
use recipec_plan::schema::{ImageProcessor, ImageStep, Overlap};

use super::{Tiles, overlap, resize};

const MAX_PIXELS: u64 = 1 << 28;

type Size = (u32, u32);

/// Rows and columns of tiles, besides the whole picture. `None` is the whole picture alone.
pub(crate) type Grid = Option<(u32, u32)>;

fn size_after(step: ImageStep, (width, height): Size) -> Size {
    let aspect = f64::from(width) / f64::from(height);
    let other_side = |longer: u32| {
        (if width >= height { f64::from(longer) / aspect } else { f64::from(longer) * aspect })
            as u32
    };
    let oriented = |longer: u32, shorter: u32| {
        if width >= height { (longer, shorter) } else { (shorter, longer) }
    };
    let (longer, shorter) = (width.max(height), width.min(height));
    match step {
        ImageStep::Resize(to) => (to.size, to.size),
        ImageStep::Crop { size } | ImageStep::OverlappingTiles(Overlap { size, .. }) => {
            (size, size)
        }
        ImageStep::Pad { .. } => (longer, longer),
        ImageStep::ShortestEdge(to) => {
            oriented((f64::from(to.size) * f64::from(longer) / f64::from(shorter)) as u32, to.size)
        }
        ImageStep::LongestEdge(to) => {
            oriented(to.size, other_side(to.size).next_multiple_of(2).max(1))
        }
        ImageStep::Tile(tile) => {
            let longer = longer.next_multiple_of(tile.size);
            oriented(longer, other_side(longer).max(1).next_multiple_of(tile.size))
        }
    }
}

/// The grid that a picture of some size is cut into, without the work of cutting it.
pub(crate) fn grid_of(processor: &ImageProcessor, original: Size) -> Result<Grid, String> {
    if let [ImageStep::OverlappingTiles(overlap)] = &processor.steps[..] {
        return Ok(Some(overlap::grid_of(overlap, original)));
    }
    let mut size = original;
    for &step in &processor.steps {
        size = size_after(step, size);
        if u64::from(size.0) * u64::from(size.1) > MAX_PIXELS {
            return Err(format!(
                "{} × {} pixels would grow to {} × {}",
                original.0, original.1, size.0, size.1
            ));
        }
    }
    let Some(ImageStep::Tile(tile)) = processor.steps.last() else { return Ok(None) };
    Ok(Some((size.1 / tile.size, size.0 / tile.size)).filter(|&grid| grid != (1, 1)))
}

/// `grid_of` must have accepted the picture. A tile gives the decoder `side` rows a side.
pub(crate) fn tiles_of(processor: &ImageProcessor, mut picture: RgbImage, side: u32) -> Tiles {
    let mut tiles = Vec::new();
    for &step in &processor.steps {
        let size = size_after(step, picture.dimensions());
        picture = match step {
            ImageStep::Resize(to) | ImageStep::ShortestEdge(to) | ImageStep::LongestEdge(to) => {
                resize(&picture, size, to.filter)
            }
            ImageStep::OverlappingTiles(overlap) => {
                return overlap::tiles_of(processor, &overlap, &picture, side);
            }
            ImageStep::Pad { fill } => centred(&picture, size.0, fill, |spare| spare / 2),
            ImageStep::Crop { size } => {
                centred(&picture, size, [0; 3], |spare| -(-spare).div_euclid(2))
            }
            ImageStep::Tile(tile) => {
                let grid = resize(&picture, size, tile.filter);
                let side = tile.size;
                if size != (side, side) {
                    for top in (0..size.1).step_by(side as usize) {
                        let lefts = (0..size.0).step_by(side as usize);
                        tiles.extend(
                            lefts.map(|left| crop_imm(&grid, left, top, side, side).to_image()),
                        );
                    }
                }
                resize(&grid, (side, side), tile.filter)
            }
        };
    }
    let numbers = tiles.iter().chain([&picture]).map(|tile| normalised(tile, processor)).collect();
    Tiles { numbers, ..Tiles::default() }
}

/// `offset` places the picture, given how much larger the square is.
fn centred(picture: &RgbImage, side: u32, fill: [u8; 3], offset: fn(i64) -> i64) -> RgbImage {
    let mut square = RgbImage::from_pixel(side, side, Rgb(fill));
    let [left, top] = [picture.width(), picture.height()]
        .map(|length| offset(i64::from(side) - i64::from(length)));
    replace(&mut square, picture, left, top);
    square
}

fn normalised(tile: &RgbImage, processor: &ImageProcessor) -> Vec<f32> {
    let channel = |channel: usize| {
        let mean = processor.mean[channel] as f32;
        let std = processor.std[channel] as f32;
        tile.pixels()
            .map(move |pixel| ((f64::from(pixel[channel]) * processor.rescale) as f32 - mean) / std)
    };
    (0..3).flat_map(channel).collect()
}
