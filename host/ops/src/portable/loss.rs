//! The head with its cross-entropy.

use candle_core::{Result, Tensor};
use candle_nn::ops::log_softmax;

use super::accumulate;
use super::activation::{softcapped, times_slope};
use crate::{HeadLosses, LossShape, Teacher};

/// Of logits, held at once.
const CHUNK_ROWS: usize = 256;

pub(super) fn head_loss(
    x: &Tensor,
    weight: &Tensor,
    shape: &LossShape,
    grad: Option<&Tensor>,
) -> Result<HeadLosses> {
    let vocab = weight.dim(0)?;
    let smoothing = f64::from(shape.smoothing);
    let ids = Tensor::arange(0, vocab as u32, x.device())?.unsqueeze(0)?;
    let (mut losses, mut divergences, mut dx) = (Vec::new(), Vec::new(), Vec::new());
    for (chunk, labels) in shape.labels.chunks(CHUNK_ROWS).enumerate() {
        let first = chunk * CHUNK_ROWS;
        let x = x.narrow(0, first, labels.len())?;
        let (logits, slope) = softcapped(x.matmul(&weight.t()?)?, shape.softcap)?;
        let log_probabilities = log_softmax(&logits, 1)?;
        let is_label = Tensor::new(labels, x.device())?.unsqueeze(1)?.broadcast_eq(&ids)?;
        let target =
            is_label.to_dtype(x.dtype())?.affine(1.0 - smoothing, smoothing / vocab as f64)?;
        losses.push((&target * &log_probabilities)?.sum(1)?.neg()?);
        let mut dlogits = (log_probabilities.exp()? - target)?;
        if let Some(teacher) = shape.teacher {
            let (divergence, gradient) = divergence(&logits, teacher, first)?;
            divergences.push(divergence);
            let share = f64::from(teacher.share);
            dlogits = ((dlogits * (1.0 - share))? + (gradient * share)?)?;
        }
        if let Some(weights) = shape.weights {
            let weights = (first..first + labels.len()).map(|row| weights.of_row(row));
            let weights = Tensor::from_iter(weights, x.device())?.unsqueeze(1)?;
            let dlogits = times_slope(dlogits.broadcast_mul(&weights)?, slope)?;
            dx.push(dlogits.matmul(weight)?);
            if let Some(grad) = grad {
                accumulate(grad, &dlogits.t()?.matmul(&x)?)?;
            }
        }
    }
    Ok(HeadLosses {
        cross_entropy: Tensor::cat(&losses, 0)?,
        divergence: shape.teacher.map(|_| Tensor::cat(&divergences, 0)).transpose()?,
        dx: shape.weights.map(|_| Tensor::cat(&dx, 0)).transpose()?,
    })
}

/// For the rows from `first` on, with the gradient of their logits.
fn divergence(logits: &Tensor, teacher: Teacher, first: usize) -> Result<(Tensor, Tensor)> {
    let ((rows, vocab), known) = (logits.dims2()?, teacher.weight.dim(0)?);
    let temperature = f64::from(teacher.temperature);
    let theirs = teacher.x.narrow(0, first, rows)?.matmul(&teacher.weight.t()?)?;
    let theirs = log_softmax(&(softcapped(theirs, teacher.softcap)?.0 / temperature)?, 1)?;
    let ours = log_softmax(&(logits / temperature)?, 1)?;

    let target = theirs.exp()?;
    let divergence = (&target * (theirs - ours.narrow(1, 0, known)?)?)?.sum(1)?;
    let gradient = (ours.exp()? - target.pad_with_zeros(1, 0, vocab - known)?)?;
    Ok(((divergence * temperature.powi(2))?, (gradient * temperature)?))
}
