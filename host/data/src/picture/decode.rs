//! Decodes PNG, JPEG, WebP, GIF and BMP, by content, to the RGB that Pillow gives.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Rgb, RgbImage};
use recipec_plan::schema::{Alpha, DeepGray, ImageProcessor, Orientation};
use recipec_plan::wording::grouped;

/// Pillow refuses more too.
const MAX_PIXELS: u64 = 178_956_970;

/// The error is the cause, for the caller to place.
pub fn decode(bytes: &[u8], processor: &ImageProcessor) -> Result<RgbImage, String> {
    let format =
        image::guess_format(bytes).map_err(|_| "it is not a PNG, JPEG, WebP, GIF or BMP file")?;
    if format == ImageFormat::Jpeg && is_cut_short(bytes) {
        return Err("the file is cut short".into());
    }
    let decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder();
    let mut decoder = decoder.map_err(|error| error.to_string())?;
    let (width, height) = decoder.dimensions();
    if u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(format!(
            "its {width} × {height} pixels are over the limit of {}",
            grouped(MAX_PIXELS)
        ));
    }
    let read = || {
        let turn = decoder.orientation()?;
        let mut picture = DynamicImage::from_decoder(decoder)?;
        if processor.orientation == Orientation::Upright {
            picture.apply_orientation(turn);
        }
        image::ImageResult::Ok(picture)
    };
    let picture = read().map_err(|error| error.to_string())?;
    if picture.width() == 0 || picture.height() == 0 {
        return Err("it has no pixels".into());
    }
    Ok(to_rgb(picture, processor.alpha, is_clipped(bytes, processor)))
}

/// Whether this is a PNG of 16-bit grey, and its values are cut off at 255.
pub(crate) fn is_clipped(bytes: &[u8], processor: &ImageProcessor) -> bool {
    const DEPTH_AND_COLOUR_TYPE: std::ops::Range<usize> = 24..26;
    let is_deep_gray =
        bytes.starts_with(b"\x89PNG") && bytes.get(DEPTH_AND_COLOUR_TYPE) == Some(&[16, 0]);
    is_deep_gray && processor.deep_gray == DeepGray::Clip
}

/// The decoder would fill the rest with grey. A thumbnail has an end marker of its own, so the
/// one that counts follows the last scan.
fn is_cut_short(jpeg: &[u8]) -> bool {
    let (mut at, mut in_scan) = (2, false);
    while let Some(&[first, marker, ref rest @ ..]) = jpeg.get(at..) {
        at += match (first, marker, rest) {
            (0xff, 0xd9, _) if in_scan => return false,
            (0xff, 0xc0..=0xcf | 0xda..=0xfe, &[high, low, ..]) => {
                in_scan |= marker == 0xda;
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
    }
    true
}

fn to_rgb(picture: DynamicImage, alpha: Alpha, is_clipped: bool) -> RgbImage {
    if let DynamicImage::ImageRgb8(rgb) = picture {
        return rgb;
    }
    // Otherwise Pillow keeps the high byte of 16 bits, where the `image` crate would round.
    let wide = picture.into_rgba16();
    RgbImage::from_fn(wide.width(), wide.height(), |x, y| {
        let [r, g, b, a] = wide
            .get_pixel(x, y)
            .0
            .map(|value| u32::from(if is_clipped { value.min(255) } else { value >> 8 }));
        let a = if alpha == Alpha::White { a } else { 255 };
        Rgb([r, g, b].map(|value| ((value * a + 255 * (255 - a) + 127) / 255) as u8))
    })
}
