//! The grid that suits a picture best, as LLaVA-NeXT chooses it, and its lines without the padding.

use std::cmp::Reverse;
use std::ops::Range;

use super::Size;

/// Its rows and columns: the first that keeps most pixels, and among those wastes fewest.
pub(super) fn grid_of(side: u32, grids: &[[u8; 2]], (width, height): Size) -> (u32, u32) {
    let rank = |&(rows, columns): &(u32, u32)| {
        let scale = scales((columns * side, rows * side), (width, height))
            .into_iter()
            .fold(f64::MAX, f64::min);
        let [across, down] = [width, height].map(|own| (f64::from(own) * scale) as u64);
        (Reverse((across * down).min(u64::from(width) * u64::from(height))), rows * columns)
    };
    grids.iter().map(|grid| grid.map(u32::from).into()).min_by_key(rank).unwrap_or((1, 1))
}

fn scales(canvas: Size, picture: Size) -> [f64; 2] {
    [f64::from(canvas.0) / f64::from(picture.0), f64::from(canvas.1) / f64::from(picture.1)]
}

/// The picture's size on the canvas.
pub(super) fn fitted(canvas: Size, picture: Size) -> Size {
    let scaled = |side: u32, scale: f64| (f64::from(side) * scale).ceil() as u32;
    match scales(canvas, picture) {
        [across, down] if across < down => (canvas.0, scaled(picture.1, across).min(canvas.1)),
        [_, down] => (scaled(picture.0, down).min(canvas.0), canvas.1),
    }
}

/// The lines and the columns of the grid's features that hold picture. A tile has `side` a side.
fn kept((rows, columns): (u32, u32), side: u32, picture: Size) -> [Range<u32>; 2] {
    let map = (columns * side, rows * side);
    let middle = |all: u32, own: u32, scale: f64| {
        let covered = ((f64::from(own) * scale * 1e7).round() / 1e7) as u32;
        let padding = all.saturating_sub(covered) / 2;
        padding..all - padding
    };
    let [across, down] = scales(map, picture);
    match f64::from(picture.0) / f64::from(picture.1) > f64::from(map.0) / f64::from(map.1) {
        true => [middle(map.1, picture.1, across), 0..map.0],
        false => [0..map.1, middle(map.0, picture.0, down)],
    }
}

/// The features that the decoder gets: the whole picture's, and then the grid's line by line.
pub(super) fn rows(
    grid: (u32, u32),
    side: u32,
    picture: Size,
) -> impl Iterator<Item = Option<u32>> {
    let [lines, columns] = kept(grid, side, picture);
    let line = move |y: u32| {
        let feature = move |x: u32| {
            Some(((1 + y / side * grid.1 + x / side) * side + y % side) * side + x % side)
        };
        columns.clone().map(feature).chain([None])
    };
    (0..side * side).map(Some).chain(lines.flat_map(line))
}
