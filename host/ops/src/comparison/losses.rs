//! Runs the head with its losses.

use candle_core::{Error, Result, Tensor};

use super::draw::Draw;
use crate::{Factors, HeadLosses, Kernels, LossShape, Teacher};

pub(super) fn head_loss(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    [rows, width, vocab]: [usize; 3],
    has_softcap: bool,
    has_teacher: bool,
) -> Result<Vec<Tensor>> {
    let spread = 4.0 / (width as f32).sqrt();
    let (x, weight) = (draw.tensor(&[rows, width])?, draw.shaped(&[vocab, width], |x| x * spread)?);
    let labels = &draw.ids(rows, vocab);
    let grad = draw.state(&[vocab, width], |x| x / 64.0)?;
    let mut results = Vec::new();
    let each = draw.numbers(rows, |x| x);
    let softcap = has_softcap.then_some(3.0);
    let known = (vocab - vocab % 5).max(1);
    let tensors = has_teacher
        .then(|| Ok::<_, Error>([draw.tensor(&[rows, 12])?, draw.tensor(&[known, 12])?]))
        .transpose()?;
    let teacher = tensors.as_ref().map(|[x, weight]| Teacher {
        x,
        weight,
        softcap: has_softcap.then_some(2.0),
        temperature: 1.5,
        share: 0.7,
    });
    for (smoothing, weights, grad) in [
        (0.0, None, None),
        (0.0, Some(Factors::Same(0.7)), None),
        (0.1, Some(Factors::EachRow(&each)), Some(&grad)),
    ] {
        let shape = LossShape { labels, softcap, smoothing, weights, teacher };
        let HeadLosses { cross_entropy, divergence, dx } =
            kernels.head_loss(&x, &weight, &shape, grad)?;
        results.extend([cross_entropy].into_iter().chain(divergence).chain(dx));
    }
    results.push(grad);
    Ok(results)
}
