//! The tuned kernels against candle-nn's forward passes, with Candle's own automatic gradients.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, loss, ops, rotary_emb};
use recipec_graph::NormSettings;
use recipec_ops::{AdamState, AdamStep, Backend, Factors, HeadLosses, LossShape, Op, Rotation};
use recipec_plan::random::Key;
use recipec_plan::schema::NormKind;

use crate::parity::assert_tensors_match;

const ROWS: usize = 19;
const WIDTH: usize = 24;

fn drawn(seed: u64, shape: &[usize]) -> Result<Var> {
    let numbers = (0..shape.iter().product::<usize>() as u64)
        .map(|n| Key::new(seed).with(n).normal_pair()[0]);
    Var::from_vec(numbers.collect(), shape, &Device::Cpu)
}

#[track_caller]
fn assert_alike(label: &str, pairs: &[(&Tensor, &Tensor)]) {
    for (number, (ours, theirs)) in pairs.iter().enumerate() {
        let [ours, theirs] =
            [ours, theirs].map(|tensor| HashMap::from([(number.to_string(), tensor.detach())]));
        assert_tensors_match(&ours, &theirs, label);
    }
}

#[test]
fn norms_agree() -> Result<()> {
    let backend = Backend::tuned_cpu(DType::F32);
    let kernels = backend.kernels(Op::Norm);
    let (x, weight, dy) =
        (drawn(0, &[ROWS, WIDTH])?, drawn(1, &[WIDTH])?, drawn(2, &[ROWS, WIDTH])?);
    for (kind, offset) in [(NormKind::Rms, 0.0), (NormKind::Rms, 1.0), (NormKind::Layer, 0.0)] {
        let scale = (weight.as_tensor() + f64::from(offset))?;
        let theirs = match kind {
            NormKind::Rms => ops::rms_norm_slow(&x, &scale, 0.01)?,
            NormKind::Layer => ops::layer_norm_slow(&x, &scale, &scale.zeros_like()?, 0.01)?,
        };
        let grads = (&theirs * dy.as_tensor())?.sum_all()?.backward()?;

        let (settings, dweight) = (NormSettings { kind, eps: 0.01, offset }, weight.zeros_like()?);
        let ours = kernels.norm(&x, &weight, None, settings)?;
        let dx = kernels.norm_backward(&dy, &x, &weight, settings, None, Some(&dweight))?;
        assert_alike(
            "norm",
            &[
                (&ours, &theirs),
                (&dx, grads.get(&x).unwrap()),
                (&dweight, grads.get(&weight).unwrap()),
            ],
        );
    }
    Ok(())
}

#[test]
fn rotations_agree() -> Result<()> {
    let (x, frequencies) = (drawn(0, &[ROWS, WIDTH])?, [1.0_f32, 0.3, 0.1, 0.01]);
    let positions = Vec::from_iter(0..ROWS as u32);
    let angles = Tensor::new(&*positions, &Device::Cpu)?.to_dtype(DType::F32)?.unsqueeze(1)?;
    let angles = angles.broadcast_mul(&Tensor::new(&frequencies, &Device::Cpu)?)?;
    let by_head = x.reshape((1, ROWS, 3, 8))?.transpose(1, 2)?.contiguous()?;
    for is_interleaved in [false, true] {
        let turn = if is_interleaved { rotary_emb::rope_i } else { rotary_emb::rope };
        let theirs = turn(&by_head, &angles.cos()?, &angles.sin()?)?
            .transpose(1, 2)?
            .reshape((ROWS, WIDTH))?;
        let rotation = Rotation::new(&positions, &frequencies, 8, is_interleaved);
        let ours =
            Backend::tuned_cpu(DType::F32).kernels(Op::Rotation).rotate(&x, &rotation, false)?;
        assert_alike("rope", &[(&ours, &theirs)]);
    }
    Ok(())
}

#[test]
fn the_head_agrees_with_a_weight_for_each_token() -> Result<()> {
    let (x, head, weights) =
        (drawn(0, &[ROWS, WIDTH])?, drawn(1, &[11, WIDTH])?, drawn(2, &[ROWS])?);
    let labels = Vec::from_iter((0..ROWS as u32).map(|row| row * 7 % 11));
    let logits = x.matmul(&head.t()?)?;
    let of_row = |row| {
        loss::cross_entropy(
            &logits.narrow(0, row, 1)?,
            &Tensor::new(&labels[row..=row], &Device::Cpu)?,
        )
    };
    let theirs = Tensor::stack(&(0..ROWS).map(of_row).collect::<Result<Vec<_>>>()?, 0)?;
    let grads = (&theirs * weights.as_tensor())?.sum_all()?.backward()?;

    let (weights, dhead) = (weights.to_vec1()?, head.zeros_like()?);
    let shape = LossShape {
        softcap: None,
        labels: &labels,
        smoothing: 0.0,
        weights: Some(Factors::EachRow(&weights)),
        teacher: None,
    };
    let HeadLosses { cross_entropy: ours, dx, .. } = Backend::tuned_cpu(DType::F32)
        .kernels(Op::HeadLoss)
        .head_loss(&x, &head, &shape, Some(&dhead))?;
    assert_alike(
        "head",
        &[
            (&ours, &theirs),
            (&dx.unwrap(), grads.get(&x).unwrap()),
            (&dhead, grads.get(&head).unwrap()),
        ],
    );
    Ok(())
}

#[test]
fn adamw_agrees() -> Result<()> {
    let (theirs, backend) = (drawn(0, &[WIDTH])?, Backend::tuned_cpu(DType::F32));
    let (weight, first, second) =
        (theirs.detach().copy()?, theirs.zeros_like()?, theirs.zeros_like()?);
    let settings = ParamsAdamW { lr: 0.1, beta1: 0.8, beta2: 0.9, eps: 1e-3, weight_decay: 0.2 };
    let mut optimizer = AdamW::new(vec![theirs.clone()], settings)?;
    for step in 1..=4 {
        let grad = drawn(step, &[WIDTH])?.detach();
        optimizer.backward_step(&(theirs.as_tensor() * &grad)?.sum_all()?)?;
        let state = AdamState {
            weight: &weight,
            grad: &grad,
            first_moment: &first,
            second_moment: &second,
            rounded: None,
        };
        let step = AdamStep {
            step,
            lr: 0.1,
            betas: [0.8, 0.9],
            eps: 1e-3,
            weight_decay: 0.2,
            gradient_scale: 1.0,
        };
        backend.kernels(Op::Optimizer).adamw(state, &step)?;
    }
    assert_alike("adamw", &[(&weight, &theirs)]);
    Ok(())
}
