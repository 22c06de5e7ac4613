//! Activations and their derivatives.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use candle_core::{Result, Tensor};
use recipec_graph::ActivationSettings;
use recipec_plan::schema::Activation;

const CUBIC: f64 = 0.044715;

/// Its value and its derivative.
pub(super) fn curve(x: &Tensor, kind: ActivationSettings) -> Result<(Tensor, Tensor)> {
    let Some(limit) = kind.limit else { return unlimited(x, kind.function) };
    let (value, slope) = unlimited(&x.minimum(limit)?, kind.function)?;
    Ok((value, (slope * x.le(limit)?.to_dtype(x.dtype())?)?))
}

/// What a gated activation multiplies by, and its derivative.
pub(super) fn factor(x: &Tensor, kind: ActivationSettings) -> Result<(Tensor, Tensor)> {
    let Some(limit) = kind.limit else { return Ok((x.clone(), x.ones_like()?)) };
    Ok(((x.clamp(-limit, limit)? + 1.0)?, x.abs()?.le(limit)?.to_dtype(x.dtype())?))
}

/// cap × tanh(x / cap), and its derivative.
pub(super) fn softcapped(x: Tensor, cap: Option<f32>) -> Result<(Tensor, Option<Tensor>)> {
    let Some(cap) = cap.map(f64::from) else { return Ok((x, None)) };
    let (tanh, slope) = unlimited(&(x / cap)?, Activation::Tanh)?;
    Ok(((tanh * cap)?, Some(slope)))
}

pub(super) fn times_slope(grad: Tensor, slope: Option<Tensor>) -> Result<Tensor> {
    slope.map_or(Ok(grad.clone()), |slope| grad * slope)
}

fn unlimited(x: &Tensor, kind: Activation) -> Result<(Tensor, Tensor)> {
    // Most are `x × gate(x)`.
    let (gate, gate_slope) = match kind {
        Activation::Identity => return Ok((x.clone(), x.ones_like()?)),
        Activation::Sigmoid => return sigmoid(x, 1.0),
        Activation::Tanh => return Ok((x.tanh()?, x.tanh()?.sqr()?.affine(-1.0, 1.0)?)),
        Activation::Relu2 => return Ok((x.relu()?.sqr()?, (x.relu()? * 2.0)?)),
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
    };
    Ok(((x * &gate)?, (gate + (x * gate_slope)?)?))
}

pub(super) fn sigmoid(x: &Tensor, steepness: f64) -> Result<(Tensor, Tensor)> {
    let gate = ((x * -steepness)?.exp()? + 1.0)?.recip()?;
    let slope = (&gate * gate.affine(-steepness, steepness)?)?;
    Ok((gate, slope))
}
