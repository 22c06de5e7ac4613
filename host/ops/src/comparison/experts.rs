//! Runs a block of experts forward and backward, with its balancing loss.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use recipec_graph::nf4;
use recipec_plan::random::Key;
use recipec_plan::schema::{self, Activation};

use super::draw::{DROPOUT, Draw};
use crate::{
    Adapter, Backend, Expert, Experts, Layer, Parameter, Router, RouterCounts, RouterPass, Tape,
};

const RANK: usize = 8;

/// A parameter for each of `count` experts, all in one buffer. It adds their gradient to `grads`.
fn stacked(
    draw: &mut Draw,
    count: usize,
    dims: &[usize],
    grads: &mut Vec<Tensor>,
) -> Result<Vec<Parameter>> {
    let (all, spread) = (
        [&[count], dims].concat(),
        dims.get(1).map_or(1.0, |&inputs| (3.0 / inputs as f32).sqrt()),
    );
    let (values, grad) = (draw.shaped(&all, |x| x * spread)?, draw.state(&all, |x| 0.01 * x)?);
    grads.push(grad.clone());
    (0..count)
        .map(|number| Ok(Parameter { value: values.get(number)?, grad: Some(grad.get(number)?) }))
        .collect()
}

pub(super) fn experts(
    backend: &Backend,
    draw: &mut Draw,
    spec: schema::Experts,
    [rows, width, ffn]: [usize; 3],
    has_bias: bool,
) -> Result<Vec<Tensor>> {
    draw.align();
    let (count, mut results) = (spec.count, Vec::new());
    let mut layers = |[outputs, inputs]: [usize; 2]| -> Result<Vec<Layer>> {
        let mut all = Vec::from_iter(
            stacked(draw, count, &[outputs, inputs], &mut results)?.into_iter().map(Layer::from),
        );
        if has_bias {
            let biases = stacked(draw, count, &[outputs], &mut results)?;
            all.iter_mut().zip(biases).for_each(|(layer, bias)| layer.bias = Some(bias));
        }
        Ok(all)
    };
    let (mut up, down) = (layers([ffn, width])?, layers([width, ffn])?);
    let halves = [
        stacked(draw, count, &[RANK, width], &mut results)?,
        stacked(draw, count, &[ffn, RANK], &mut results)?,
    ];
    for (number, layer) in up.iter_mut().enumerate() {
        let [down, up] = halves.each_ref().map(|half| half[number].clone().into());
        let site = Key::new(number as u64);
        layer.adapter = Some(Adapter { down, up, scale: 0.5, dropout: DROPOUT, site }.into());
    }
    let layout = nf4::Layout { shape: [ffn, width], scales: nf4::Scales::Nested };
    let gates = draw.four_bits(count, layout, (3.0 / width as f32).sqrt())?;
    let router = Router {
        spec,
        layer: None,
        choice_bias: draw.numbers(if spec.choice_bias { count } else { 0 }, |x| 0.1 * x),
        scales: spec
            .learned_scales
            .then(|| stacked(draw, 1, &[count], &mut results)?[0].as_matrix(1))
            .transpose()?,
    };
    let each = up.into_iter().zip(down).enumerate().map(|(number, (up, down))| {
        let words = Parameter { value: gates.get(number)?, grad: None };
        Ok(Expert { gate: Some(Layer { nf4: Some(layout), ..words.into() }), up, down })
    });
    let block =
        Experts::new(router, each.collect::<Result<_>>()?, Activation::Silu.into(), DROPOUT);

    // With this weight, the balancing loss has about as much of the gradient as the rest.
    let token_weight = (rows as f64 / spec.balance.max(1e-3)) as f32;
    let counts = Arc::new(RouterCounts::new(spec, vec![[3, 2], [rows, 1]], token_weight));
    let mut tape = Tape::training(backend);
    let x = tape.variable(draw.tensor(&[rows + 3, width])?);
    let logits = tape.variable(draw.shaped(&[rows + 3, count], |x| 2.0 * x)?);
    let keys = draw.keys(rows + 3);
    let pass =
        RouterPass { keys: Some(&keys), site: Key::new(0), counts: Some((0, counts.clone())) };
    let output = block.forward(&mut tape, &x, Some(&logits), pass)?;
    results.extend(tape.differentiate(
        &output,
        draw.tensor(&[rows + 3, width])?,
        &[&x, &logits],
    )?);
    let balance = counts.balance(backend)?;
    let sums = [balance.loss].into_iter().chain(balance.selections.concat());
    results.extend([
        output.value().clone(),
        Tensor::from_iter(sums.map(|sum| sum as f32), &Device::Cpu)?,
    ]);
    Ok(results)
}
