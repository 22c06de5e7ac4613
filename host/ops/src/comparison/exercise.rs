//! Runs one op forward and backward, with and without each of its options.

use candle_core::{DType, Error, Result, Tensor};
use recipec_graph::NormSettings;
use recipec_plan::schema::Activation;

use super::draw::Draw;
use super::{experts, losses, optimizers, sequences};
use crate::{Backend, Factors, Kernels, Need, Op, Rotation};

/// Everything that the op returned or wrote to.
pub(super) fn exercise(
    backend: &Backend,
    need: &Need,
    rows: usize,
    seed: u64,
) -> Result<Vec<Tensor>> {
    let kernels = backend.kernels(Op::of(need));
    let draw = &mut Draw::new(backend, seed);
    match *need {
        Need::Copy { width } => copy(kernels, draw, [rows, width]),
        Need::Linear { inputs, outputs } => linear(kernels, draw, [rows, inputs, outputs]),
        Need::Norm { width, settings } => norm(kernels, draw, [rows, width], settings),
        Need::Activation { width, kind, is_gated } => {
            let dims = [rows, width];
            let spread = draw.pick(&[1.0, 4.0, 200.0]);
            let x = draw.shaped(&dims, |x| x * spread)?;
            let dy = draw.tensor(&dims)?;
            let reach = kind.limit.map_or(1.0, |limit| 1.5 * limit);
            let factor = is_gated.then(|| draw.shaped(&dims, |x| x * reach)).transpose()?;
            let (dx, dfactor) = kernels.activation_backward(&dy, &x, factor.as_ref(), kind)?;
            let value = kernels.activation(&x, factor.as_ref(), kind)?;
            Ok([value, dx].into_iter().chain(dfactor).collect())
        }
        Need::Clamp => {
            let (x, dy) = (draw.tensor(&[rows, 77])?, draw.tensor(&[rows, 77])?);
            let bounds = [draw.pick(&[-0.25, f32::NEG_INFINITY]), 0.5];
            Ok(vec![kernels.clamp(&x, None, bounds)?, kernels.clamp(&x, Some(&dy), bounds)?])
        }
        Need::Add { width } => {
            Ok(vec![kernels.add(&draw.tensor(&[rows, width])?, &draw.tensor(&[rows, width])?)?])
        }
        Need::Scaling { width } => {
            let a = draw.tensor(&[rows, width])?;
            let b = draw.tensor(&[rows, width])?;
            let factors = draw.numbers(rows, |x| x);
            let same = kernels.scale_rows(&a, Factors::Same(0.3))?;
            Ok(vec![
                same,
                kernels.scale_rows(&a, Factors::EachRow(&factors))?,
                kernels.dot_rows(&a, &b)?,
            ])
        }
        Need::Dropout { width } => {
            let dropout = draw.dropout(rows).ok_or_else(|| Error::msg("no dropout"))?;
            Ok(vec![kernels.dropout(&draw.tensor(&[rows, width])?, &dropout)?])
        }
        Need::Embedding { entries, width } => {
            let ids = draw.ids(rows, entries);
            let table = draw.tensor(&[entries, width])?;
            let grad = draw.state(&[entries, width], |x| x)?;
            let dy = kernels.input(
                draw.numbers(rows * width, |x| x),
                (rows, width),
                backend.device(),
            )?;
            kernels.gather_rows_grad(&dy, &ids, &grad)?;
            Ok(vec![kernels.gather_rows(&table, &ids)?, grad])
        }
        Need::Rotation { heads, head_dim, rotary_dim, is_interleaved, has_factors, has_axes } => {
            let positions = draw.ids(rows, 100_000);
            let frequencies = draw.numbers(rotary_dim / 2, f32::abs);
            let mut rotation = Rotation::new(&positions, &frequencies, head_dim, is_interleaved);
            if has_factors {
                let other = draw.numbers(rotary_dim / 2, f32::abs);
                rotation = rotation
                    .with_magnitude(1.3)
                    .with_other(&other, (0..rows).map(|row| row % 3 == 0));
            }
            if has_axes {
                let [lines, columns] = [500, 700].map(|most| draw.ids(rows, most));
                rotation = rotation
                    .with_axes(&[&lines, &columns], draw.ids(rotary_dim / 2, 3).into_iter());
            }
            let x = draw.tensor(&[rows, heads * head_dim])?;
            Ok(vec![kernels.rotate(&x, &rotation, false)?, kernels.rotate(&x, &rotation, true)?])
        }
        Need::Attention { .. } => sequences::attention(kernels, draw, need, rows),
        Need::Convolution { width, taps } => {
            sequences::convolution(kernels, draw, [rows, width, taps])
        }
        Need::Recurrence(settings) => sequences::recurrence(kernels, draw, settings, rows),
        Need::HeadLoss { width, vocab, has_softcap } => {
            losses::head_loss(kernels, draw, [rows, width, vocab], has_softcap, false)
        }
        Need::Divergence { width, vocab, has_softcap } => {
            losses::head_loss(kernels, draw, [rows, width, vocab], has_softcap, true)
        }
        Need::Experts { routing, width, ffn, has_bias } => {
            experts::experts(backend, draw, routing, [rows, width, ffn], has_bias)
        }
        Need::Nf4(layout) => {
            Ok(vec![kernels.dequantize(&draw.four_bits(1, layout, 1.0)?.get(0)?, layout)?])
        }
        Need::Optimizer { numbers } => optimizers::adamw(backend, kernels, draw, numbers),
        Need::Adam8bit { numbers } => optimizers::adamw_8bit(kernels, draw, numbers),
        Need::Muon { shape } => optimizers::muon(kernels, draw, shape),
    }
}

fn copy(kernels: &dyn Kernels, draw: &mut Draw, dims: [usize; 2]) -> Result<Vec<Tensor>> {
    let (x, wide) = (draw.tensor(&dims)?, draw.state(&dims, |x| x)?);
    let [rows, width] = dims;
    let target = draw.tensor(&[2 * rows + 3, width])?;
    kernels.set_rows(&target, 1, &x)?;
    kernels.zero(&target.narrow(0, rows + 2, rows)?)?;
    let scattered = draw.tensor(&[2 * rows, width])?;
    kernels.put_rows(&scattered, &Vec::from_iter((0..rows as u32).map(|row| row + row / 3)), &x)?;
    Ok(vec![
        scattered,
        kernels.cast(&x, DType::F32)?,
        kernels.cast(&wide, x.dtype())?,
        kernels.join_columns(&[
            x.clone(),
            kernels.slice_columns(&x, width / 3..width)?,
            x.clone(),
        ])?,
        kernels.join_rows(&[target.clone(), x])?,
        target,
    ])
}

fn linear(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    [rows, inputs, outputs]: [usize; 3],
) -> Result<Vec<Tensor>> {
    let x = draw.tensor(&[rows, inputs])?;
    let dy = draw.tensor(&[rows, outputs])?;
    let weight = draw.tensor(&[outputs, inputs])?;
    let bias = draw.tensor(&[outputs])?;
    let dweight = draw.state(&[outputs, inputs], |x| x)?;
    let dbias = draw.state(&[outputs], |x| x)?;
    kernels.linear_weight_grad(&dy, &x, &dweight)?;
    kernels.bias_grad(&dy, &dbias)?;
    let [weights, biases] = [draw.tensor(&[3, outputs, inputs])?, draw.tensor(&[3, outputs])?];
    let mut siblings = Vec::new();
    for number in [1, 0, 2] {
        siblings.push((weights.get(number)?, biases.get(number)?));
    }
    let mut results = Vec::from(kernels.linear_activated(
        &x,
        &weight,
        Some(&bias),
        Activation::GeluTanh.into(),
    )?);
    for (count, has_bias) in [(3, true), (2, false)] {
        let layers =
            siblings[..count].iter().map(|(weight, bias)| (weight, has_bias.then_some(bias)));
        results.extend(kernels.linears(&x, &Vec::from_iter(layers))?);
    }
    results.extend([
        kernels.linear(&x, &weight, None)?,
        kernels.linear(&x, &weight, Some(&bias))?,
        kernels.linear_onto(&x, &weight, draw.tensor(&[rows, outputs])?)?,
        kernels.linear_input_grad(&dy, &weight, None)?,
        kernels.linear_input_grad(&dy, &weight, Some(draw.tensor(&[rows, inputs])?))?,
        dweight,
        dbias,
    ]);
    Ok(results)
}

fn norm(
    kernels: &dyn Kernels,
    draw: &mut Draw,
    dims: [usize; 2],
    norm: NormSettings,
) -> Result<Vec<Tensor>> {
    let x = draw.shaped(&dims, |x| x + 0.5)?;
    let dy = draw.tensor(&dims)?;
    let other = draw.tensor(&dims)?;
    let scale = draw.tensor(&dims[1..])?;
    let bias = draw.tensor(&dims[1..])?;
    let dscale = draw.state(&dims[1..], |x| x)?;
    let dbias = draw.state(&dims[1..], |x| x)?;
    kernels.bias_grad(&dy, &dbias)?;
    let [sum, normed] = kernels.add_norm([&x, &other], &scale, Some(&bias), norm)?;
    Ok(vec![
        kernels.norm(&x, &scale, None, norm)?,
        kernels.norm_backward(&dy, &x, &scale, norm, None, None)?,
        kernels.norm_backward(&dy, &x, &scale, norm, Some(&other), Some(&dscale))?,
        sum,
        normed,
        dscale,
        dbias,
    ])
}
