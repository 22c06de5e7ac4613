//! The head with its losses, a chunk of rows at a time.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::launching::{PACK, WARP, input, int, output};
use super::matmul::{Matrix, Store};
use super::{Argument, Driver, TunedGpu};
use crate::{Factors, HeadLosses, LossShape, Teacher};

/// Tensor cores want rows that start at round addresses, and chunks that fill their tiles.
const ROUND: usize = 64;

/// A vocabulary such as GPT-2's 50,257 would keep whole products off the fastest kernels, so its
/// last few ids get small ones of their own. They come first, where sums are still small to round.
fn aligned_parts(vocab: usize) -> impl Iterator<Item = Range<usize>> {
    let bulk = if vocab.is_multiple_of(PACK) { vocab } else { vocab / ROUND * ROUND };
    [bulk..vocab, 0..bulk].into_iter().filter(|ids| !ids.is_empty())
}

impl<D: Driver> TunedGpu<D> {
    pub(super) fn chunked_loss(
        &self,
        x: &Tensor,
        weight: &Tensor,
        shape: &LossShape,
        grad: Option<&Tensor>,
    ) -> Result<HeadLosses> {
        let (rows, vocab) = (x.dim(0)?, weight.dim(0)?);
        let stride = vocab.next_multiple_of(ROUND);
        let models = 1 + usize::from(shape.teacher.is_some());
        let chunks = (models * rows * stride).div_ceil(D::LOGITS_AT_ONCE);
        let chunk_rows = rows.div_ceil(chunks).next_multiple_of(ROUND).min(rows);
        let threads = (vocab / 32).next_multiple_of(WARP).clamp(WARP, 1024);

        let labels = self.driver.upload(shape.labels)?;
        let losses = self.empty_f32(rows)?;
        let all_logits = self.empty_f32(chunk_rows * stride)?;
        let divergences = shape.teacher.map(|_| self.empty_f32(rows)).transpose()?;
        let all_theirs = shape.teacher.map(|_| self.empty_f32(chunk_rows * stride)).transpose()?;
        let weight = Matrix::of(weight)?;
        let (each, same) = self.device_factors(shape.weights.unwrap_or(Factors::Same(0.0)))?;
        let dx = shape.weights.map(|_| self.empty(x.shape())).transpose()?;
        let all_dlogits = dx.as_ref().map(|_| self.empty(chunk_rows * stride)).transpose()?;
        for start in (0..rows).step_by(chunk_rows) {
            let len = chunk_rows.min(rows - start);
            let chunk = |tensor: &Tensor| tensor.narrow(0, start, len);
            let used =
                |scratch: &Tensor| scratch.narrow(0, 0, len * stride)?.reshape((len, stride));
            let logits = used(&all_logits)?;
            let dlogits = all_dlogits.as_ref().map(used).transpose()?;
            let x = chunk(x)?;
            let losses = chunk(&losses)?;
            let labels = chunk(&labels)?;
            let weights = each.as_ref().map(chunk).transpose()?;
            let x = Matrix::of(&x)?;
            self.logits(&logits, x, weight, vocab)?;
            let mut arguments = vec![
                output(&losses),
                Argument::Out(dlogits.as_ref()),
                input(&logits),
                input(&labels),
                Argument::In(weights.as_ref()),
                int(vocab)?,
                int(stride)?,
                Argument::Float(shape.softcap.unwrap_or(0.0)),
                Argument::Float(shape.smoothing),
                Argument::Float(same),
            ];
            let theirs = all_theirs.as_ref().map(used).transpose()?;
            let divergences = divergences.as_ref().map(chunk).transpose()?;
            if let Some(((teacher, theirs), divergences)) =
                shape.teacher.zip(theirs.as_ref()).zip(divergences.as_ref())
            {
                arguments.push(output(divergences));
                arguments.extend(self.teachers_logits(teacher, start, theirs)?);
            }
            let kernel = if shape.teacher.is_some() { "distil" } else { "cross_entropy" };
            self.launch(kernel, [len, 1], threads, threads / WARP * size_of::<f32>(), &arguments)?;

            let Some((dx, dlogits)) = dx.as_ref().zip(dlogits.as_ref()) else { continue };
            let dlogits = Matrix::first_columns(dlogits, vocab)?;
            let dx = chunk(dx)?;
            for (ids, store) in aligned_parts(vocab).zip([Store::Overwrite, Store::Add]) {
                let dlogits = dlogits.columns(ids.clone());
                self.matmul(Matrix::of(&dx)?, dlogits, weight.rows(ids.clone()), store)?;
                if let Some(grad) = grad {
                    self.matmul(Matrix::of(grad)?.rows(ids), dlogits.t(), x, Store::Add)?;
                }
            }
        }
        Ok(HeadLosses { cross_entropy: losses, divergence: divergences, dx })
    }

    fn logits(&self, out: &Tensor, x: Matrix, weight: Matrix, vocab: usize) -> Result<()> {
        aligned_parts(vocab).try_for_each(|ids| {
            self.matmul(
                Matrix::of(out)?.columns(ids.clone()),
                x,
                weight.rows(ids).t(),
                Store::Overwrite,
            )
        })
    }

    /// Fills `logits` with the rows from `start` on, and returns the arguments that describe them.
    fn teachers_logits<'a>(
        &self,
        teacher: Teacher,
        start: usize,
        logits: &'a Tensor,
    ) -> Result<[Argument<'a>; 5]> {
        let (x, known) = (teacher.x.narrow(0, start, logits.dim(0)?)?, teacher.weight.dim(0)?);
        self.logits(logits, Matrix::of(&x)?, Matrix::of(teacher.weight)?, known)?;
        let [softcap, temperature, share] =
            [teacher.softcap.unwrap_or(0.0), teacher.temperature, teacher.share]
                .map(Argument::Float);
        Ok([input(logits), int(known)?, softcap, temperature, share])
    }
}
