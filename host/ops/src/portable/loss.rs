//! The head with its cross-entropy.

use candle_core::{Result, Tensor};

use super::{accumulate, log_softmax};
use crate::LossShape;

pub(super) fn head_loss(
    x: &Tensor,
    weight: &Tensor,
    shape: &LossShape,
    grad: Option<&Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let (vocab, smoothing) = (weight.dim(0)?, f64::from(shape.smoothing));
    let ids = Tensor::arange(0, vocab as u32, x.device())?.unsqueeze(0)?;
    let (mut losses, mut dx) = (Vec::new(), Vec::new());
    for (chunk, labels) in shape.labels.chunks(LossShape::CHUNK_ROWS).enumerate() {
        let x = x.narrow(0, chunk * LossShape::CHUNK_ROWS, labels.len())?;
        let log_probabilities = log_softmax(&x.matmul(&weight.t()?)?)?;
        let is_label = Tensor::new(labels, x.device())?.unsqueeze(1)?.broadcast_eq(&ids)?;
        let target =
            is_label.to_dtype(x.dtype())?.affine(1.0 - smoothing, smoothing / vocab as f64)?;
        losses.push((&target * &log_probabilities)?.sum(1)?.neg()?);
        if let Some(scale) = shape.gradient_scale {
            let dlogits = ((log_probabilities.exp()? - target)? * f64::from(scale))?;
            dx.push(dlogits.matmul(weight)?);
            if let Some(grad) = grad {
                accumulate(grad, &dlogits.t()?.matmul(&x)?)?;
            }
        }
    }
    let dx = shape.gradient_scale.map(|_| Tensor::cat(&dx, 0)).transpose()?;
    Ok((Tensor::cat(&losses, 0)?, dx))
}
