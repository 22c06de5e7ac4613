//! Activations and their derivatives.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use candle_core::{Result, Tensor};
use recipec_plan::schema::Activation;

const CUBIC: f64 = 0.044715;

/// Each activation is `x × gate(x)`. This is the gate and its derivative.
fn gate(x: &Tensor, kind: Activation) -> Result<(Tensor, Tensor)> {
    Ok(match kind {
        Activation::Relu => (x.gt(0.0)?.to_dtype(x.dtype())?, x.zeros_like()?),
        Activation::Silu => sigmoid(x, 1.0)?,
        Activation::QuickGelu => sigmoid(x, 1.702)?,
        Activation::Gelu => {
            let density = ((x.sqr()? * -0.5)?.exp()? / (2.0 * PI).sqrt())?;
            ((x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?, density)
        }
        Activation::GeluTanh => {
            let root = (2.0 / PI).sqrt();
            let tanh = (x * x.sqr()?.affine(root * CUBIC, root)?)?.tanh()?;
            let inner_slope = x.sqr()?.affine(3.0 * root * CUBIC, root)?;
            (tanh.affine(0.5, 0.5)?, (tanh.sqr()?.affine(-0.5, 0.5)? * inner_slope)?)
        }
    })
}

fn sigmoid(x: &Tensor, steepness: f64) -> Result<(Tensor, Tensor)> {
    let gate = ((x * -steepness)?.exp()? + 1.0)?.recip()?;
    let slope = (&gate * gate.affine(-steepness, steepness)?)?;
    Ok((gate, slope))
}

pub(super) fn value(x: &Tensor, kind: Activation) -> Result<Tensor> {
    x * gate(x, kind)?.0
}

pub(super) fn slope(x: &Tensor, kind: Activation) -> Result<Tensor> {
    let (gate, gate_slope) = gate(x, kind)?;
    gate + (x * gate_slope)?
}
