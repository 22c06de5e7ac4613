//! What a processor's steps make of a picture's size. Sizes round as in transformers.

use recipec_plan::schema::{ImageProcessor, ImageStep, Overlap, PatchPositions};
use recipec_plan::{PictureLayout, Rows};

use super::{Size, best_grid, overlap};

const MAX_PIXELS: u64 = 1 << 28;
/// Of `within_budget`.
const MAX_ASPECT: u64 = 200;

/// How a picture is cut, known without the work of cutting it.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    pub original: Size,
    pub tile: Size,
    /// Rows and columns of tiles, besides the whole picture.
    pub grid: Option<(u32, u32)>,
    /// Those that one tile gives the decoder.
    pub tokens: u32,
    /// Those along its width.
    pub line_len: u32,
}

fn area((width, height): Size) -> u64 {
    u64::from(width) * u64::from(height)
}

fn within_budget(size: Size, multiple: u32, [least, most]: [u32; 2]) -> Size {
    let scaled = |scale: &dyn Fn(f64) -> f64, round: fn(f64) -> f64| -> Size {
        let side = |side| {
            (round(scale(f64::from(side)) / f64::from(multiple)) as u32).saturating_mul(multiple)
        };
        (side(size.0), side(size.1))
    };
    let rounded = scaled(&|side| side, f64::round_ties_even);
    if area(rounded) > most.into() {
        let excess = (area(size) as f64 / f64::from(most)).sqrt();
        scaled(&|side| side / excess, |count| count.floor().max(1.0))
    } else if area(rounded) < least.into() {
        let lack = (f64::from(least) / area(size) as f64).sqrt();
        scaled(&|side| side * lack, f64::ceil)
    } else {
        rounded
    }
}

fn fill_budget((width, height): Size, multiple: u32, pixels: u32) -> Size {
    let scale = (f64::from(pixels) / area((width, height)) as f64).sqrt();
    let count = |side: u32| (scale * f64::from(side) / f64::from(multiple)) as u32;
    let most = pixels / multiple.pow(2);
    let (across, down) = match (count(width), count(height)) {
        (_, 0) => (most.min(width / height), 1),
        (0, _) => (1, most.min(height / width)),
        counts => counts,
    };
    (across.saturating_mul(multiple), down.saturating_mul(multiple))
}

fn within_side((width, height): Size, multiple: u32, longest: u32) -> Size {
    let excess = (f64::from(width.max(height)) / f64::from(longest)).max(1.0);
    [width, height]
        .map(|side| ((f64::from(side) / excess) as u32).next_multiple_of(multiple))
        .into()
}

pub(super) fn size_after(step: &ImageStep, size: Size) -> Size {
    let (width, height) = size;
    let aspect = f64::from(width) / f64::from(height);
    let other_side = |longer: u32| {
        (if width >= height { f64::from(longer) / aspect } else { f64::from(longer) * aspect })
            as u32
    };
    let oriented = |longer: u32, shorter: u32| {
        if width >= height { (longer, shorter) } else { (shorter, longer) }
    };
    let (longer, shorter) = (width.max(height), width.min(height));
    match *step {
        ImageStep::Resize(to) => (to.size, to.size),
        ImageStep::Crop { size }
        | ImageStep::OverlappingTiles(Overlap { size, .. })
        | ImageStep::BestGrid { size, .. } => (size, size),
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
        ImageStep::WithinBudget { multiple, min_pixels, max_pixels, .. } => {
            within_budget(size, multiple, [min_pixels, max_pixels])
        }
        ImageStep::FillBudget { multiple, pixels, .. } => fill_budget(size, multiple, pixels),
        ImageStep::WithinSide { multiple, size: longest, .. } => {
            within_side(size, multiple, longest)
        }
    }
}

/// The error says what would become of the picture.
fn checked_size_after(step: &ImageStep, size: Size) -> Result<Size, String> {
    let [longer, shorter] = [size.0.max(size.1), size.0.min(size.1)].map(u64::from);
    if matches!(step, ImageStep::WithinBudget { .. }) && longer > MAX_ASPECT * shorter {
        return Err(format!("are over {MAX_ASPECT} times as long as they are wide"));
    }
    let (width, height) = size_after(step, size);
    match area((width, height)) {
        0 => Err(format!("would shrink to {width} × {height}")),
        1..=MAX_PIXELS => Ok((width, height)),
        _ => Err(format!("would grow to {width} × {height}")),
    }
}

impl Tiling {
    pub fn of(
        processor: &ImageProcessor,
        layout: PictureLayout,
        original: Size,
    ) -> Result<Self, String> {
        let fault = |what: String| format!("{} × {} pixels {what}", original.0, original.1);
        let mut steps = processor.steps.iter();
        let size =
            steps.try_fold(original, |size, step| checked_size_after(step, size)).map_err(fault)?;
        let (tile, grid) = match processor.steps.last() {
            Some(ImageStep::OverlappingTiles(overlap)) => {
                (size, Some(overlap::grid_of(overlap, original)))
            }
            Some(ImageStep::BestGrid { size: side, grids, .. }) => {
                (size, Some(best_grid::grid_of(*side, grids, original)))
            }
            Some(ImageStep::Tile(tile)) => {
                let grid = (size.1 / tile.size, size.0 / tile.size);
                ((tile.size, tile.size), Some(grid).filter(|&grid| grid != (1, 1)))
            }
            _ => (size, None),
        };
        if let PatchPositions::ColumnsAndRows { max_len } = layout.positions
            && tile.0.max(tile.1) as usize / layout.patch_size > max_len
        {
            return Err(fault(format!(
                "would have more than the {max_len} patches a side that have positions"
            )));
        }
        let tokens = layout.count_in(Rows::PictureTokens, tile) as u32;
        Ok(Self { original, tile, grid, tokens, line_len: tile.0 / layout.token_side() as u32 })
    }

    pub fn tiles(&self) -> u32 {
        1 + self.grid.map_or(0, |(rows, columns)| rows * columns)
    }

    pub fn pixels(&self) -> u64 {
        u64::from(self.tiles()) * area(self.tile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected sizes are those of transformers' processors, with their published settings.
    #[test]
    fn sizes_round_as_in_transformers() {
        let budget = [56 * 56, 28 * 28 * 1280];
        assert_eq!(within_budget((640, 70), 28, budget), (644, 56));
        assert_eq!(within_budget((4000, 3000), 28, budget), (1148, 840));
        assert_eq!(within_budget((5, 3), 28, budget), (84, 56));
        assert_eq!(fill_budget((640, 480), 48, 280 * 48 * 48), (912, 672));
        assert_eq!(fill_budget((1, 5000), 48, 280 * 48 * 48), (48, 280 * 48));
        assert_eq!(within_side((4000, 3000), 28, 1540), (1540, 1176));
    }
}
