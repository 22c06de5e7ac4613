//! Activations, fused with the product of a gated MLP.

use std::convert::identity;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use rayon::prelude::*;
use recipec_graph::ActivationSettings;
use recipec_plan::schema::Activation;

use super::number::Number;
use super::rows::{TASK_NUMBERS, for_each_row};
use super::simd::{EXP_BATCH, exp, exp_each, vectorised};

/// √(2/π).
const ROOT: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f32 = 0.044715;

/// Numbers whose exponentials are taken before anything else is done with them.
const BLOCK: usize = 4 * EXP_BATCH;

/// Its value and slope at x, where `power` is e⁻ˣ.
#[inline(always)]
fn sigmoid(power: f32) -> (f32, f32) {
    let value = 1.0 / (1.0 + power);
    (value, value * (1.0 - value))
}

/// `power` is e⁻²ˣ.
#[inline(always)]
fn tanh(power: f32) -> (f32, f32) {
    let (value, slope) = sigmoid(power);
    (2.0 * value - 1.0, 4.0 * slope)
}

/// Turns each x into cap × tanh(x / cap), and returns the slopes.
#[inline(always)]
pub(super) fn softcap(numbers: &mut [f32], cap: f32) -> Vec<f32> {
    let mut slopes = vec![0.0; numbers.len()];
    let inverse = cap.recip();
    for (x, slope) in numbers.iter_mut().zip(&mut slopes) {
        let point = tanh(exp(-2.0 * (*x * inverse)));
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

    /// As it leaves it, with its slope. NaN stays NaN.
    #[inline(always)]
    fn input(self, x: f32) -> (f32, f32) {
        if x > self.bound { (self.bound, 0.0) } else { (x, 1.0) }
    }

    /// Likewise.
    #[inline(always)]
    fn factor(self, factor: f32) -> (f32, f32) {
        let Self { bound, shift } = self;
        let (factor, slope) =
            if factor.abs() > bound { (bound.copysign(factor), 0.0) } else { (factor, 1.0) };
        (factor + shift, slope)
    }
}

/// The value and slope of `x × sigmoid(u)`, where `power` is e⁻ᵘ and `du` is the slope of `u`.
#[inline(always)]
fn sigmoid_gated(x: f32, power: f32, du: f32) -> (f32, f32) {
    let gate = 1.0 / (1.0 + power);
    let value = x * gate;
    (value, (value * du).mul_add(1.0 - gate, gate))
}

/// Uses formula 7.1.26 of Abramowitz and Stegun, whose error in erf is below 1.5e-7.
#[inline(always)]
fn gelu(x: f32, bell: f32) -> (f32, f32) {
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = 0.254_829_6
        + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4)));
    let tail = 0.5 * t * series * bell;
    let gate = if x < 0.0 { tail } else { 1.0 - tail };
    (x * gate, gate + x * bell * (0.5 * ROOT))
}

/// Runs `$body` for each block of `$x`, which starts at `$start`. `$points` are its values and slopes,
/// with each x held to `$bound`. Each kind gets loops of its own, without a branch inside.
macro_rules! with_curve {
    ($kind:expr, $x:expr, $bound:expr, |$start:ident, $points:ident| $body:expr) => {
        with_curve!(@each $kind, $x, $bound, $start, $points, $body,
            Relu: |x| if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) },
            Relu2: |x| if x <= 0.0 { (0.0, 0.0) } else { (x * x, 2.0 * x) },
            Identity: |x| (x, 1.0),
            Sigmoid: |x, power = exp(-x)| sigmoid(power),
            Tanh: |x, power = exp(-2.0 * x)| tanh(power),
            Silu: |x, power = exp(-x)| sigmoid_gated(x, power, 1.0),
            QuickGelu: |x, power = exp(-1.702 * x)| sigmoid_gated(x, power, 1.702),
            Gelu: |x, bell = exp(-0.5 * x * x)| gelu(x, bell),
            GeluTanh: |x, power = exp(-x * (x * x).mul_add(2.0 * ROOT * CUBIC, 2.0 * ROOT))|
                sigmoid_gated(x, power, (x * x).mul_add(6.0 * ROOT * CUBIC, 2.0 * ROOT)),
        )
    };
    (@each $kind:expr, $numbers:expr, $bound:expr, $start:ident, $points:ident, $body:expr,
        $($name:ident: |$x:ident $(, $power:ident = exp($exponent:expr))?| $point:expr,)*) => {
        match $kind {
            $(Activation::$name => {
                #[allow(unused_mut)]
                let mut powers = [0.0; BLOCK];
                for (index, block) in $numbers.chunks(BLOCK).enumerate() {
                    $(
                        for (power, x) in powers.iter_mut().zip(block) {
                            let $x = $bound(x.wide());
                            *power = $exponent;
                        }
                        for batch in powers.as_chunks_mut::<EXP_BATCH>().0 {
                            exp_each(batch);
                        }
                    )?
                    let $start = index * BLOCK;
                    #[allow(unused_variables)]
                    let $points = block.iter().zip(&powers).map(
                        #[inline(always)]
                        |(x, &power)| {
                            let $x = $bound(x.wide());
                            $(let $power = power;)?
                            $point
                        },
                    );
                    $body
                }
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
            let first = task * TASK_NUMBERS;
            let x = &x[first..][..out.len()];
            let Some(factor) = factor else {
                return with_curve!(kind.function, x, identity, |start, points| {
                    for (out, (value, _)) in out[start..].iter_mut().zip(points) {
                        *out = T::rounded(value);
                    }
                });
            };
            let limit = Limit::of(kind);
            with_curve!(kind.function, x, |x| limit.input(x).0, |start, points| {
                let numbers = out[start..].iter_mut().zip(&factor[first + start..]);
                for ((out, factor), (value, _)) in numbers.zip(points) {
                    *out = T::rounded(value * limit.factor(factor.wide()).0);
                }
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
            let [dy, x] = [dy, x].map(|input| &input[task * TASK_NUMBERS..][..dx.len()]);
            with_curve!(kind.function, x, identity, |start, points| {
                for ((dx, dy), (_, slope)) in dx[start..].iter_mut().zip(&dy[start..]).zip(points) {
                    *dx = T::rounded(dy.wide() * slope);
                }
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
            (inputs.map(|input| &input[task * TASK_NUMBERS..][..dx.len()]), Limit::of(kind));
        vectorised(
            #[inline(always)]
            || {
                with_curve!(kind.function, x, |x| limit.input(x).0, |start, points| {
                    let outputs = dx[start..].iter_mut().zip(&mut dfactor[start..]);
                    let inputs = dy[start..].iter().zip(&x[start..]).zip(&factor[start..]);
                    for (((dx, dfactor), ((dy, x), factor)), (value, slope)) in
                        outputs.zip(inputs).zip(points)
                    {
                        let passes = limit.input(x.wide()).1;
                        let (factor, factor_passes) = limit.factor(factor.wide());
                        *dx = T::rounded(dy.wide() * slope * factor * passes);
                        *dfactor = T::rounded(dy.wide() * value * factor_passes);
                    }
                });
            },
        );
    });
}
