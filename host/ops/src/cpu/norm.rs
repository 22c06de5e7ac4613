//! LayerNorm and RMSNorm. A row's statistics cost less to compute again than to keep.

use rayon::prelude::*;
use recipec_graph::NormSettings;
use recipec_plan::schema::NormKind;

use super::number::Number;
use super::rows::{for_each_row, row, rows_per_task};
use super::simd::{sum_of, vectorised};

/// A norm's parameters, in f32.
pub(super) struct Norm {
    settings: NormSettings,
    scale: Vec<f32>,
    bias: Vec<f32>,
}

impl Norm {
    pub fn new<T: Number>(weight: &[T], bias: Option<&[T]>, settings: NormSettings) -> Self {
        let scale = Vec::from_iter(weight.iter().map(|weight| weight.wide() + settings.offset));
        let bias =
            bias.map_or(vec![0.0; scale.len()], |bias| bias.iter().map(|it| it.wide()).collect());
        Self { settings, scale, bias }
    }

    /// What is subtracted from the row, and what it is then multiplied by.
    #[inline(always)]
    fn statistics<T: Number>(&self, x: &[T]) -> (f32, f32) {
        let (width, is_centred) = (x.len() as f32, self.settings.kind == NormKind::Layer);
        let mean = if is_centred { sum_of([x], |[x]| x) / width } else { 0.0 };
        let variance = sum_of([x], |[x]| (x - mean) * (x - mean)) / width;
        (mean, (variance + self.settings.eps as f32).sqrt().recip())
    }

    #[inline(always)]
    fn forward_row<T: Number>(&self, out: &mut [T], x: &[T]) {
        let (mean, factor) = self.statistics(x);
        for (((out, x), scale), bias) in out.iter_mut().zip(x).zip(&self.scale).zip(&self.bias) {
            *out = T::rounded((x.wide() - mean) * factor * scale + bias);
        }
    }

    pub fn forward<T: Number>(&self, out: &mut [T], x: &[T]) {
        let width = self.scale.len();
        for_each_row(
            out,
            width,
            #[inline(always)]
            |index, out| self.forward_row(out, row(x, index, width)),
        );
    }

    /// Writes `a + b` and its norm, in one pass.
    pub fn forward_of_sum<T: Number>(&self, [sum, out]: [&mut [T]; 2], [a, b]: [&[T]; 2]) {
        let width = self.scale.len();
        let len = rows_per_task(width) * width;
        let tasks = (
            sum.par_chunks_mut(len),
            out.par_chunks_mut(len),
            a.par_chunks(len),
            b.par_chunks(len),
        );
        tasks.into_par_iter().for_each(|(sum, out, a, b)| {
            vectorised(
                #[inline(always)]
                || {
                    for ((sum, a), b) in sum.iter_mut().zip(a).zip(b) {
                        *sum = T::rounded(a.wide() + b.wide());
                    }
                    for (out, sum) in out.chunks_mut(width).zip(sum.chunks(width)) {
                        self.forward_row(out, sum);
                    }
                },
            );
        });
    }

    /// Writes the input's gradient, and returns partial sums of the scale's.
    pub fn backward<T: Number>(
        &self,
        dx: &mut [T],
        [dy, x]: [&[T]; 2],
        residual: Option<&[T]>,
    ) -> Vec<Vec<f32>> {
        let width = self.scale.len();
        let (rows, zeros) = (rows_per_task(width).max(16), vec![T::rounded(0.0); width]);
        let tasks = dx.par_chunks_mut(rows * width).enumerate().map(|(task, chunk)| {
            let (mut dscale, mut room) = (vec![0.0; width], vec![0.0; 2 * width]);
            vectorised(
                #[inline(always)]
                || {
                    for (index, dx) in (task * rows..).zip(chunk.chunks_mut(width)) {
                        let residual = residual.map_or(&*zeros, |all| row(all, index, width));
                        let inputs = [row(dy, index, width), row(x, index, width), residual];
                        self.backward_row(dx, &mut dscale, inputs, &mut room);
                    }
                },
            );
            dscale
        });
        tasks.collect()
    }

    #[inline(always)]
    fn backward_row<T: Number>(
        &self,
        dx: &mut [T],
        dscale: &mut [f32],
        [dy, x, residual]: [&[T]; 3],
        room: &mut [f32],
    ) {
        let (width, (mean, factor)) = (x.len() as f32, self.statistics(x));
        let (units, dunits) = room.split_at_mut(x.len());
        let outputs = units.iter_mut().zip(dunits.iter_mut()).zip(dscale);
        for (((unit, dunit), dscale), ((dy, x), scale)) in
            outputs.zip(dy.iter().zip(x).zip(&self.scale))
        {
            *unit = (x.wide() - mean) * factor;
            *dunit = dy.wide() * scale;
            *dscale += dy.wide() * *unit;
        }
        let shift = match self.settings.kind {
            NormKind::Layer => sum_of([&*dunits], |[dunit]| dunit) / width,
            NormKind::Rms => 0.0,
        };
        let along = sum_of([&*units, dunits], |[unit, dunit]| unit * dunit) / width;
        for (((dx, unit), dunit), residual) in
            dx.iter_mut().zip(&*units).zip(&*dunits).zip(residual)
        {
            *dx = T::rounded((dunit - shift - unit * along) * factor + residual.wide());
        }
    }
}
