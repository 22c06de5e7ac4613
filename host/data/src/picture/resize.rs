//! Resampling with Pillow's arithmetic, so that pixels are the ones a model was trained on:
//! one direction at a time, in fixed point and rounded to 8 bits.

use std::f64::consts::PI;

use image::RgbImage;
use recipec_plan::schema::Filter;

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// The first source pixel that an output pixel draws on, and the weights from there on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) }
}

/// How far a filter reaches, and its curve.
fn kernel(filter: Filter) -> (f64, fn(f64) -> f64) {
    match filter {
        Filter::Nearest | Filter::Box => (0.5, |x| f64::from(x > -0.5 && x <= 0.5)),
        Filter::Bilinear => (1.0, |x| (1.0 - x.abs()).max(0.0)),
        Filter::Hamming => {
            (1.0, |x| f64::from(x.abs() < 1.0) * sinc(x) * (0.54 + 0.46 * (PI * x).cos()))
        }
        Filter::Bicubic => (2.0, |x| match x.abs() {
            x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            _ => 0.0,
        }),
        Filter::Lanczos => (3.0, |x| f64::from((-3.0..3.0).contains(&x)) * sinc(x) * sinc(x / 3.0)),
    }
}

fn taps(from: u32, to: u32, filter: Filter) -> Vec<Taps> {
    let scale = f64::from(from) / f64::from(to);
    if filter == Filter::Nearest || from == to {
        // Pillow steps by repeated addition, which decides ties.
        let centres = std::iter::successors(Some(scale / 2.0), |centre| Some(centre + scale));
        let tap = |centre: f64| Taps {
            first: (centre as usize).min(from as usize - 1),
            weights: vec![2 * HALF],
        };
        return centres.take(to as usize).map(tap).collect();
    }
    let ((reach, curve), stretch) = (kernel(filter), scale.max(1.0));
    let tap = |index: u32| {
        let centre = (f64::from(index) + 0.5) * scale;
        let first = (centre - reach * stretch + 0.5) as usize;
        let end = ((centre + reach * stretch + 0.5) as usize).min(from as usize);
        let weights: Vec<_> =
            (first..end).map(|at| curve((at as f64 - centre + 0.5) * stretch.recip())).collect();
        let total: f64 = weights.iter().sum();
        let fixed = |weight: f64| (weight / total * f64::from(2 * HALF)).round() as i32;
        Taps { first, weights: weights.into_iter().map(fixed).collect() }
    };
    (0..to).map(tap).collect()
}

fn rounded(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

pub fn resize(picture: &RgbImage, (width, height): (u32, u32), filter: Filter) -> RgbImage {
    let lost_columns = i64::from(picture.width()) - i64::from(width);
    let lost_rows = i64::from(picture.height()) - i64::from(height);
    // The order decides the rounding. This is Pillow 13's; earlier ones always began across.
    if lost_rows > 2 * lost_columns.max(0) {
        resize_across(&resize_down(picture, height, filter), width, filter)
    } else {
        resize_down(&resize_across(picture, width, filter), height, filter)
    }
}

fn resize_across(picture: &RgbImage, width: u32, filter: Filter) -> RgbImage {
    let taps = taps(picture.width(), width, filter);
    let mut resized = RgbImage::new(width, picture.height());
    for (out, row) in
        resized.chunks_mut(3 * width as usize).zip(picture.chunks(3 * picture.width() as usize))
    {
        for (out, Taps { first, weights }) in out.as_chunks_mut::<3>().0.iter_mut().zip(&taps) {
            let mut sums = [HALF; 3];
            for (pixel, weight) in row.as_chunks::<3>().0[*first..].iter().zip(weights) {
                sums = [0, 1, 2].map(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
            }
            *out = sums.map(rounded);
        }
    }
    resized
}

fn resize_down(picture: &RgbImage, height: u32, filter: Filter) -> RgbImage {
    let line = 3 * picture.width() as usize;
    let mut resized = RgbImage::new(picture.width(), height);
    for (out, Taps { first, weights }) in
        resized.chunks_mut(line).zip(taps(picture.height(), height, filter))
    {
        let mut sums = vec![HALF; line];
        for (row, weight) in picture.as_raw()[first * line..].chunks(line).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = rounded(sum));
    }
    resized
}
