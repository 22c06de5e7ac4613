//! The causal depthwise convolution, as a sum of shifted copies.

use candle_core::{Result, Tensor};

use super::accumulate;

/// Zeroes the rows that are among the first `count` of their sequence.
fn without_first(x: &Tensor, count: usize, positions: &[u32]) -> Result<Tensor> {
    let kept = positions.iter().map(|&position| f32::from(position as usize >= count));
    x.broadcast_mul(&Tensor::from_iter(kept, x.device())?.unsqueeze(1)?)
}

/// Each row is the one that lies so far `back` in its sequence.
fn shifted(x: &Tensor, back: usize, positions: &[u32]) -> Result<Tensor> {
    without_first(&x.pad_with_zeros(0, back, 0)?.narrow(0, 0, positions.len())?, back, positions)
}

/// Each tap's weights as a row, with how far back it reaches.
fn taps(weight: &Tensor) -> Result<Vec<(usize, Tensor)>> {
    let count = weight.dim(1)?;
    (0..count).map(|tap| Ok((count - 1 - tap, weight.narrow(1, tap, 1)?.t()?))).collect()
}

pub(super) fn forward(x: &Tensor, weight: &Tensor, positions: &[u32]) -> Result<Tensor> {
    taps(weight)?.into_iter().try_fold(x.zeros_like()?, |sum, (back, tap)| {
        sum + shifted(x, back, positions)?.broadcast_mul(&tap)?
    })
}

pub(super) fn backward(
    dy: &Tensor,
    x: &Tensor,
    weight: &Tensor,
    positions: &[u32],
    grad: Option<&Tensor>,
) -> Result<Tensor> {
    let mut dx = x.zeros_like()?;
    let mut dtaps = Vec::new();
    for (back, tap) in taps(weight)? {
        let passed = without_first(dy, back, positions)?.broadcast_mul(&tap)?;
        dx = (dx + passed.pad_with_zeros(0, 0, back)?.narrow(0, back, positions.len())?)?;
        dtaps.push((dy * shifted(x, back, positions)?)?.sum(0)?);
    }
    if let Some(grad) = grad {
        accumulate(grad, &Tensor::stack(&dtaps, 1)?)?;
    }
    Ok(dx)
}
