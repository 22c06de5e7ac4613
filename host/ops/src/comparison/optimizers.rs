//! Runs the optimizers' kernels.

use candle_core::{DType, Device, Result, Tensor};
use recipec_plan::optimizer_state::BLOCK;

use super::draw::Draw;
use crate::{AdamState, AdamStep, Backend, ByteAdamState, Kernels, byte_moments};

fn step(draw: &mut Draw) -> AdamStep {
    let step = draw.pick(&[1, 2, 1000]);
    AdamStep {
        step,
        lr: 0.1,
        betas: [0.9, 0.95],
        eps: 1e-3,
        weight_decay: 0.2,
        gradient_scale: 0.5,
    }
}

pub(super) fn adamw(
    backend: &Backend,
    kernels: &dyn Kernels,
    draw: &mut Draw,
    numbers: usize,
) -> Result<Vec<Tensor>> {
    let dims = [numbers];
    let weight = draw.state(&dims, |x| x)?;
    let grad = draw.state(&dims, |x| x)?;
    let part = draw.state(&dims, |x| x)?;
    let first = draw.state(&dims, |x| x)?;
    let second = draw.state(&dims, |x| x * x)?;
    let rounded = Some(draw.tensor(&dims)?).filter(|copy| copy.dtype() != weight.dtype());
    kernels.move_gradient(&part, &grad)?;
    let norm = kernels.squared_norm(&[&grad, &first])?.sqrt() as f32;
    let state = AdamState {
        weight: &weight,
        grad: &grad,
        first_moment: &first,
        second_moment: &second,
        rounded: rounded.as_ref(),
    };
    kernels.adamw(state, &step(draw))?;
    let norm = Tensor::new(&[norm], backend.device())?;
    Ok([weight, grad, part, first, second, norm].into_iter().chain(rounded).collect())
}

pub(super) fn adamw_8bit(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    numbers: usize,
) -> Result<Vec<Tensor>> {
    let (weight, grad) = (draw.state(&[numbers], |x| x)?, draw.state(&[numbers], |x| x)?);
    let rounded = Some(draw.tensor(&[numbers])?).filter(|copy| copy.dtype() != weight.dtype());
    let mut moment = || {
        let words = draw.ids(numbers.div_ceil(4), 1 << 32);
        Ok::<_, candle_core::Error>((
            draw.words(words)?,
            draw.state(&[numbers.div_ceil(BLOCK)], f32::abs)?,
        ))
    };
    let (first, second) = (moment()?, moment()?);
    let (codes, scales) = ([&first.0, &second.0], [&first.1, &second.1]);
    let state =
        ByteAdamState { weight: &weight, grad: &grad, codes, scales, rounded: rounded.as_ref() };
    kernels.adamw_8bit(state, &step(draw), 3 * BLOCK)?;

    // A last bit may tip a code over, so the moments are compared as roughly as bf16.
    let words = [first.0.to_vec1::<u32>()?, second.0.to_vec1()?];
    let sizes = [first.1.to_vec1::<f32>()?, second.1.to_vec1()?];
    let decoded = (0..numbers).flat_map(|place| {
        let codes = words.each_ref().map(|words| words[place / 4].to_le_bytes()[place % 4]);
        byte_moments::moments(codes, sizes.each_ref().map(|sizes| sizes[place / BLOCK]))
    });
    let moments = Tensor::from_iter(decoded, &Device::Cpu)?.to_dtype(DType::BF16)?;
    Ok([weight, grad, first.1, second.1, moments].into_iter().chain(rounded).collect())
}

pub(super) fn muon(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    shape: [usize; 2],
) -> Result<Vec<Tensor>> {
    let (x, other) = (draw.state(&shape, |x| x)?, draw.state(&shape, |x| x)?);
    kernels.mix(&x, 0.9, &other, -0.3)?;
    let unit = kernels.unit_norm(&x, draw.pick(&[1e-7, 1e4]))?;
    let size = Tensor::new(&[kernels.squared_norm(&[&unit])?.ln() as f32], &Device::Cpu)?;
    let gram = kernels.multiply([&unit, &other], [false, true])?;
    Ok(vec![
        kernels.multiply([&x, &other], [true, false])?,
        kernels.multiply([&gram, &x], [false; 2])?,
        x,
        unit,
        size,
    ])
}
