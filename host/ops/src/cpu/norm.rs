//! LayerNorm and RMSNorm. A row's statistics cost less to compute again than to keep.

use std::borrow::Cow;

use rayon::prelude::*;
use recipec_graph::NormSettings;
use recipec_plan::schema::NormKind;

use super::rows::{add_to, for_each_row, row, rows_per_task};
use super::simd::{sum_of, vectorised};

/// What is subtracted from the row, and what it is then multiplied by.
#[inline(always)]
fn statistics(x: &[f32], norm: NormSettings) -> (f32, f32) {
    let width = x.len() as f32;
    let mean = if norm.kind == NormKind::Layer { sum_of([x], |[x]| x) / width } else { 0.0 };
    let variance = sum_of([x], |[x]| (x - mean) * (x - mean)) / width;
    (mean, (variance + norm.eps as f32).sqrt().recip())
}

fn scale_of(weight: &[f32], norm: NormSettings) -> Cow<'_, [f32]> {
    if norm.offset == 0.0 {
        weight.into()
    } else {
        weight.iter().map(|w| w + norm.offset).collect()
    }
}

pub(super) fn forward(
    out: &mut [f32],
    x: &[f32],
    weight: &[f32],
    bias: Option<&[f32]>,
    norm: NormSettings,
) {
    let (width, scale) = (weight.len(), &*scale_of(weight, norm));
    for_each_row(
        out,
        width,
        #[inline(always)]
        |index, out| {
            let x = row(x, index, width);
            let (mean, factor) = statistics(x, norm);
            for ((out, x), scale) in out.iter_mut().zip(x).zip(scale) {
                *out = (x - mean) * factor * scale;
            }
            add_to(out, bias.unwrap_or_default());
        },
    );
}

/// Writes the input's gradient, and returns partial sums of the scale's.
pub(super) fn backward(
    dx: &mut [f32],
    [dy, x, weight]: [&[f32]; 3],
    residual: Option<&[f32]>,
    norm: NormSettings,
) -> Vec<Vec<f32>> {
    let (width, scale) = (weight.len(), &*scale_of(weight, norm));
    let rows = rows_per_task(width).max(16);
    let tasks = dx.par_chunks_mut(rows * width).enumerate().map(|(task, chunk)| {
        let mut dscale = vec![0.0; width];
        vectorised(
            #[inline(always)]
            || {
                for (index, dx) in (task * rows..).zip(chunk.chunks_mut(width)) {
                    backward_row(
                        dx,
                        &mut dscale,
                        [row(dy, index, width), row(x, index, width), scale],
                        norm,
                    );
                    add_to(dx, residual.map_or(&[], |residual| row(residual, index, width)));
                }
            },
        );
        dscale
    });
    tasks.collect()
}

#[inline(always)]
fn backward_row(
    dx: &mut [f32],
    dscale: &mut [f32],
    [dy, x, scale]: [&[f32]; 3],
    norm: NormSettings,
) {
    let width = x.len() as f32;
    let (mean, factor) = statistics(x, norm);
    let shift = match norm.kind {
        NormKind::Layer => sum_of([dy, scale], |[dy, scale]| dy * scale) / width,
        NormKind::Rms => 0.0,
    };
    let along = sum_of([dy, scale, x], |[dy, scale, x]| dy * scale * (x - mean)) * factor / width;
    for ((((dx, dscale), dy), x), scale) in dx.iter_mut().zip(dscale).zip(dy).zip(x).zip(scale) {
        let unit = (x - mean) * factor;
        *dscale += dy * unit;
        *dx = (dy * scale - shift - unit * along) * factor;
    }
}
