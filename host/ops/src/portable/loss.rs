//! The head with its cross-entropy.

use candle_core::{Result, Tensor};
use candle_nn::ops::log_softmax;

use super::accumulate;
use super::activation::{softcapped, times_slope};
use crate::LossShape;

pub(super) fn head_loss(
    x: &Tensor,
    weight: &Tensor,
    shape: &LossShape,
    grad: Option<&Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let vocab = weight.dim(0)?;
    let smoothing = f64::from(shape.smoothing);
    let ids = Tensor::arange(0, vocab as u32, x.device())?.unsqueeze(0)?;
    let (mut losses, mut dx) = (Vec::new(), Vec::new());
    for (chunk, labels) in shape.labels.chunks(LossShape::CHUNK_ROWS).enumerate() {
        let first = chunk * LossShape::CHUNK_ROWS;
        let x = x.narrow(0, first, labels.len())?;
        let (logits, slope) = softcapped(x.matmul(&weight.t()?)?, shape.softcap)?;
        let log_probabilities = log_softmax(&logits, 1)?;
        let is_label = Tensor::new(labels, x.device())?.unsqueeze(1)?.broadcast_eq(&ids)?;
        let target =
            is_label.to_dtype(x.dtype())?.affine(1.0 - smoothing, smoothing / vocab as f64)?;
        losses.push((&target * &log_probabilities)?.sum(1)?.neg()?);
        if let Some(weights) = shape.weights {
            let weights = (first..first + labels.len()).map(|row| weights.of_row(row));
            let weights = Tensor::from_iter(weights, x.device())?.unsqueeze(1)?;
            let dlogits = (log_probabilities.exp()? - target)?.broadcast_mul(&weights)?;
            let dlogits = times_slope(dlogits, slope)?;
            dx.push(dlogits.matmul(weight)?);
            if let Some(grad) = grad {
                accumulate(grad, &dlogits.t()?.matmul(&x)?)?;
            }
        }
    }
    let dx = shape.weights.map(|_| Tensor::cat(&dx, 0)).transpose()?;
    Ok((Tensor::cat(&losses, 0)?, dx))
}
