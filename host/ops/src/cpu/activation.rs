//! Activations, fused with the product of a gated MLP.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use rayon::prelude::*;
use recipec_graph::ActivationSettings;
use recipec_plan::schema::Activation;

use super::number::Number;
use super::rows::{TASK_NUMBERS, for_each_row};
use super::simd::{exp, vectorised};

/// √(2/π).
const ROOT: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f32 = 0.044715;

/// Its value and slope.
#[inline(always)]
fn sigmoid(x: f32) -> (f32, f32) {
    let value = 1.0 / (1.0 + exp(-x));
    (value, value * (1.0 - value))
}

#[inline(always)]
fn tanh(x: f32) -> (f32, f32) {
    let (value, slope) = sigmoid(2.0 * x);
    (2.0 * value - 1.0, 4.0 * slope)
}

/// Turns each x into cap × tanh(x / cap), and returns the slopes.
#[inline(always)]
pub(super) fn softcap(numbers: &mut [f32], cap: f32) -> Vec<f32> {
    let mut slopes = vec![0.0; numbers.len()];
    let inverse = cap.recip();
    for (x, slope) in numbers.iter_mut().zip(&mut slopes) {
        let point = tanh(*x * inverse);
        (*x, *slope) = (cap * point.0, point.1);
    }
    slopes
}

/// Without a limit it changes nothing, so that one loop serves both cases.
#[derive(Clone, Copy)]
struct Limit {
    bound: f32,
    shift: f32,
}

impl Limit {
    fn of(kind: ActivationSettings) -> Self {
        Self { bound: kind.limit.unwrap_or(f32::INFINITY), shift: kind.limit.map_or(0.0, |_| 1.0) }
    }

    /// The input and the factor as it leaves them, each with its slope. NaN stays NaN.
    #[inline(always)]
    fn apply(self, x: f32, factor: f32) -> [(f32, f32); 2] {
        let Self { bound, shift } = self;
        let (factor, slope) =
            if factor.abs() > bound { (bound.copysign(factor), 0.0) } else { (factor, 1.0) };
        [if x > bound { (bound, 0.0) } else { (x, 1.0) }, (factor + shift, slope)]
    }
}

/// The value and slope of `x × sigmoid(u)`, where `du` is the slope of `u`.
#[inline(always)]
fn sigmoid_gated(x: f32, u: f32, du: f32) -> (f32, f32) {
    let gate = 1.0 / (1.0 + exp(-u));
    let value = x * gate;
    (value, (value * du).mul_add(1.0 - gate, gate))
}

/// Uses formula 7.1.26 of Abramowitz and Stegun, whose error in erf is below 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    let bell = exp(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = 0.254_829_6
        + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4)));
    let tail = 0.5 * t * series * bell;
    let gate = if x < 0.0 { tail } else { 1.0 - tail };
    (x * gate, gate + x * bell * (0.5 * ROOT))
}

/// Runs `$body` with `$curve` as the function from x to its value and slope. Each kind gets a
/// loop of its own, without a branch inside.
macro_rules! with_curve {
    ($kind:expr, |$curve:ident| $body:expr) => {
        with_curve!(@each $kind, $curve, $body,
            Relu: |x| if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) },
            Relu2: |x| if x <= 0.0 { (0.0, 0.0) } else { (x * x, 2.0 * x) },
            Identity: |x| (x, 1.0),
            Sigmoid: |x| sigmoid(x),
            Tanh: |x| tanh(x),
            Silu: |x| sigmoid_gated(x, x, 1.0),
            QuickGelu: |x| sigmoid_gated(x, 1.702 * x, 1.702),
            Gelu: |x| gelu(x),
            GeluTanh: |x| sigmoid_gated(
                x,
                x * (x * x).mul_add(2.0 * ROOT * CUBIC, 2.0 * ROOT),
                (x * x).mul_add(6.0 * ROOT * CUBIC, 2.0 * ROOT),
            ),
        )
    };
    (@each $kind:expr, $curve:ident, $body:expr, $($name:ident: |$x:ident| $value:expr,)*) => {
        match $kind {
            $(Activation::$name => {
                #[inline(always)]
                fn $curve($x: f32) -> (f32, f32) {
                    $value
                }
                $body
            })*
        }
    };
}

pub(super) fn forward<T: Number>(
    out: &mut [T],
    x: &[T],
    factor: Option<&[T]>,
    kind: ActivationSettings,
) {
    for_each_row(
        out,
        TASK_NUMBERS,
        #[inline(always)]
        |task, out| {
            let start = task * TASK_NUMBERS;
            let numbers = out.iter_mut().zip(&x[start..]);
            let Some(factor) = factor else {
                return with_curve!(kind.function, |curve| for (out, x) in numbers {
                    *out = T::rounded(curve(x.wide()).0);
                });
            };
            let limit = Limit::of(kind);
            with_curve!(kind.function, |curve| for ((out, x), factor) in
                numbers.zip(&factor[start..])
            {
                let [(x, _), (factor, _)] = limit.apply(x.wide(), factor.wide());
                *out = T::rounded(curve(x).0 * factor);
            });
        },
    );
}

pub(super) fn clamp(out: &mut [f32], x: &[f32], dy: Option<&[f32]>, [min, max]: [f32; 2]) {
    for_each_row(
        out,
        TASK_NUMBERS,
        #[inline(always)]
        |task, out| {
            let start = task * TASK_NUMBERS;
            let numbers = out.iter_mut().zip(&x[start..]);
            match dy {
                Some(dy) => numbers
                    .zip(&dy[start..])
                    .for_each(|((out, &x), &dy)| *out = if x < min || x > max { 0.0 } else { dy }),
                // `f32::clamp` would panic on stored bounds that are the wrong way round.
                None => numbers.for_each(|(out, &x)| {
                    *out = if x > max {
                        max
                    } else if x < min {
                        min
                    } else {
                        x
                    }
                }),
            }
        },
    );
}

pub(super) fn backward<T: Number>(dx: &mut [T], dy: &[T], x: &[T], kind: ActivationSettings) {
    for_each_row(
        dx,
        TASK_NUMBERS,
        #[inline(always)]
        |task, dx| {
            let inputs = dy[task * TASK_NUMBERS..].iter().zip(&x[task * TASK_NUMBERS..]);
            with_curve!(kind.function, |curve| for (dx, (dy, x)) in dx.iter_mut().zip(inputs) {
                *dx = T::rounded(dy.wide() * curve(x.wide()).1);
            });
        },
    );
}

pub(super) fn backward_gated<T: Number>(
    dx: &mut [T],
    dfactor: &mut [T],
    inputs: [&[T]; 3],
    kind: ActivationSettings,
) {
    let tasks = dx.par_chunks_mut(TASK_NUMBERS).zip(dfactor.par_chunks_mut(TASK_NUMBERS));
    tasks.enumerate().for_each(|(task, (dx, dfactor))| {
        let ([dy, x, factor], limit) =
            (inputs.map(|input| &input[task * TASK_NUMBERS..]), Limit::of(kind));
        vectorised(
            #[inline(always)]
            || {
                let numbers = dx.iter_mut().zip(dfactor).zip(dy).zip(x).zip(factor);
                with_curve!(
                    kind.function,
                    |curve| for ((((dx, dfactor), dy), x), factor) in numbers {
                        let [(x, passes), (factor, factor_passes)] =
                            limit.apply(x.wide(), factor.wide());
                        let (value, slope) = curve(x);
                        *dx = T::rounded(dy.wide() * slope * factor * passes);
                        *dfactor = T::rounded(dy.wide() * value * factor_passes);
                    }
                );
            },
        );
    });
}
