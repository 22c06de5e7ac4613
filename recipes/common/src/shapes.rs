//! An embedded sample: pictures of one coloured shape, each with its caption. No two are alike,
//! so the validation split holds only unseen pictures.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const SIDE: i32 = 32;
const PICTURES: usize = 4000;
/// Blue, green and red, as BMP orders them.
const COLOURS: [(&str, [u8; 3]); 6] = [
    ("red", [40, 40, 230]),
    ("green", [60, 200, 40]),
    ("blue", [240, 90, 50]),
    ("yellow", [40, 220, 240]),
    ("purple", [220, 60, 170]),
    ("white", [240, 240, 240]),
];

/// Whether a point lies in the shape of some radius around the origin.
type Covers = fn(i32, i32, i32) -> bool;

const SHAPES: [(&str, Covers); 4] = [
    ("circle", |x, y, radius| x * x + y * y <= radius * radius),
    ("square", |x, y, radius| x.abs().max(y.abs()) < radius),
    ("triangle", |x, y, radius| y > -radius && 2 * x.abs() + y <= radius),
    ("cross", |x, y, radius| x.abs().max(y.abs()) <= radius && 3 * x.abs().min(y.abs()) < radius),
];

pub fn records() -> String {
    let count = COLOURS.len() * SHAPES.len() * 5 * 7 * 7;
    // A stride that shares no factor with `count` never visits a picture twice.
    (0..PICTURES).map(|index| record(index * 2227 % count)).collect()
}

fn record(number: usize) -> String {
    let mut digit = crate::digits_of(number);
    let (colour, bgr) = COLOURS[digit(COLOURS.len())];
    let (shape, covers) = SHAPES[digit(SHAPES.len())];
    let radius = 8 + digit(5) as i32;
    let x = 13 + digit(7) as i32;
    let y = 13 + digit(7) as i32;
    let picture =
        BASE64_STANDARD.encode(bitmap(bgr, |column, row| covers(column - x, row - y, radius)));
    format!(
        "{{\"image\":\"data:image/bmp;base64,{picture}\",\"caption\":\"a {colour} {shape}\"}}\n"
    )
}

/// A BMP file of one bit a pixel, on black. Its rows go from the bottom up.
fn bitmap(bgr: [u8; 3], is_set: impl Fn(i32, i32) -> bool) -> Vec<u8> {
    let pixels_start = 62;
    let pixel_bytes = 4 * SIDE;
    let planes_and_bits = 0x1_0001;
    let header = [
        pixels_start + pixel_bytes,
        0,
        pixels_start,
        40,
        SIDE,
        SIDE,
        planes_and_bits,
        0,
        pixel_bytes,
        0,
        0,
        2,
        0,
    ];
    let palette = [0, 0, 0, 0, bgr[0], bgr[1], bgr[2], 0];
    let row = |row| {
        (0..SIDE)
            .fold(0_u32, |bits, column| bits << 1 | u32::from(is_set(column, row)))
            .to_be_bytes()
    };
    b"BM"
        .iter()
        .copied()
        .chain(header.into_iter().flat_map(i32::to_le_bytes))
        .chain(palette)
        .chain((0..SIDE).flat_map(row))
        .collect()
}
