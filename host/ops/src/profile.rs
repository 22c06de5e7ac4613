//! Times each kernel, for `run --profile`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use candle_core::{DType, Device, Error, Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings, nf4};
use recipec_plan::random::Key;
use recipec_plan::schema::Experts;

use crate::{
    AdamState, AdamStep, Attended, AttentionGradients, AttentionShape, BalanceSlopes,
    ByteAdamState, Dropout, Factors, GroupedKernels, HeadLosses, Kernels, LossShape, Need,
    RecurrenceInputs, RecurrenceShape, Rotation, Routed, Stack,
};

/// The calls and seconds of each kernel. Clones share them.
#[derive(Clone, Default)]
pub struct Timings(Arc<Mutex<BTreeMap<&'static str, (u64, f64)>>>);

impl Timings {
    /// All since the last time.
    pub fn take(&self) -> BTreeMap<&'static str, (u64, f64)> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub(crate) struct Timed {
    pub inner: Arc<dyn Kernels>,
    pub device: Device,
    pub timings: Timings,
}

impl Timed {
    fn kernels(&self) -> Result<&dyn Kernels> {
        Ok(&*self.inner)
    }

    fn grouped_kernels(&self) -> Result<&dyn GroupedKernels> {
        self.inner.grouped().ok_or_else(|| Error::msg("there are no grouped kernels"))
    }

    /// A GPU is waited for at both ends, or its work would count towards a later kernel.
    fn time<T>(&self, name: &'static str, kernel: impl FnOnce() -> Result<T>) -> Result<T> {
        self.device.synchronize()?;
        let started = Instant::now();
        let result = kernel()?;
        self.device.synchronize()?;
        let mut timings = self.timings.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (calls, seconds) = timings.entry(name).or_default();
        *calls += 1;
        *seconds += started.elapsed().as_secs_f64();
        Ok(result)
    }
}

macro_rules! timed {
    (by $inner:ident; $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$result> {
            self.time(stringify!($name), || self.$inner()?.$name($($argument),*))
        }
    )*};
}

impl Kernels for Timed {
    fn lacks(&self, need: &Need) -> Option<String> {
        self.inner.lacks(need)
    }

    fn grouped(&self) -> Option<&dyn GroupedKernels> {
        self.inner.grouped().map(|_| self as _)
    }

    timed! {
        by kernels;
        input(numbers: Vec<f32>, shape: (usize, usize), device: &Device) -> Tensor;
        cast(x: &Tensor, dtype: DType) -> Tensor;
        set_rows(target: &Tensor, first: usize, rows: &Tensor) -> ();
        put_rows(target: &Tensor, places: &[u32], rows: &Tensor) -> ();
        join_rows(parts: &[Tensor]) -> Tensor;
        slice_columns(x: &Tensor, columns: Range<usize>) -> Tensor;
        join_columns(parts: &[Tensor]) -> Tensor;
        zero(x: &Tensor) -> ();
        linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor;
        linears(x: &Tensor, layers: &[(&Tensor, Option<&Tensor>)]) -> Vec<Tensor>;
        linear_activated(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, kind: ActivationSettings) -> [Tensor; 2];
        linear_onto(x: &Tensor, weight: &Tensor, onto: Tensor) -> Tensor;
        linear_input_grad(dy: &Tensor, weight: &Tensor, onto: Option<Tensor>) -> Tensor;
        linear_weight_grad(dy: &Tensor, x: &Tensor, grad: &Tensor) -> ();
        bias_grad(dy: &Tensor, grad: &Tensor) -> ();
        norm(x: &Tensor, scale: &Tensor, bias: Option<&Tensor>, norm: NormSettings) -> Tensor;
        add_norm(terms: [&Tensor; 2], scale: &Tensor, bias: Option<&Tensor>, norm: NormSettings) -> [Tensor; 2];
        norm_backward(dy: &Tensor, x: &Tensor, scale: &Tensor, norm: NormSettings, residual: Option<&Tensor>,
            grad: Option<&Tensor>) -> Tensor;
        activation(x: &Tensor, factor: Option<&Tensor>, kind: ActivationSettings) -> Tensor;
        activation_backward(dy: &Tensor, x: &Tensor, factor: Option<&Tensor>, kind: ActivationSettings)
            -> (Tensor, Option<Tensor>);
        add(a: &Tensor, b: &Tensor) -> Tensor;
        clamp(x: &Tensor, dy: Option<&Tensor>, bounds: [f32; 2]) -> Tensor;
        scale_rows(x: &Tensor, factors: Factors) -> Tensor;
        dot_rows(a: &Tensor, b: &Tensor) -> Tensor;
        dropout(x: &Tensor, dropout: &Dropout) -> Tensor;
        gather_rows(table: &Tensor, rows: &[u32]) -> Tensor;
        gather_rows_grad(dy: &Tensor, rows: &[u32], grad: &Tensor) -> ();
        rotate(x: &Tensor, rotation: &Rotation, reverse: bool) -> Tensor;
        attention(qkv: [&Tensor; 3], shape: &AttentionShape) -> Attended;
        attention_backward(dy: &Tensor, qkv: [&Tensor; 3], saved: &[Tensor], shape: &AttentionShape)
            -> AttentionGradients;
        convolve(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, positions: &[u32]) -> Tensor;
        convolve_backward(dy: &Tensor, x: &Tensor, weight: &Tensor, positions: &[u32], grad: Option<&Tensor>)
            -> Tensor;
        recurrence(inputs: &RecurrenceInputs<Tensor>, shape: &RecurrenceShape, state: Option<&Tensor>) -> Tensor;
        recurrence_backward(dy: &Tensor, inputs: &RecurrenceInputs<Tensor>, shape: &RecurrenceShape)
            -> RecurrenceInputs<Tensor>;
        head_loss(x: &Tensor, weight: &Tensor, shape: &LossShape, grad: Option<&Tensor>)
            -> HeadLosses;
        move_gradient(part: &Tensor, grad: &Tensor) -> ();
        squared_norm(tensors: &[&Tensor]) -> f64;
        adamw(state: AdamState, step: &AdamStep) -> ();
        adamw_8bit(state: ByteAdamState, step: &AdamStep, first: usize) -> ();
        mix(target: &Tensor, own: f32, other: &Tensor, factor: f32) -> ();
        multiply(factors: [&Tensor; 2], are_transposed: [bool; 2]) -> Tensor;
        unit_norm(x: &Tensor, least: f32) -> Tensor;
        dequantize(words: &Tensor, layout: nf4::Layout) -> Tensor;
    }
}

impl GroupedKernels for Timed {
    timed! {
        by grouped_kernels;
        route(logits: &Tensor, spec: Experts, choice_bias: &[f32]) -> Routed;
        route_backward(routed: &Routed, dweights: &Tensor, balance: Option<BalanceSlopes>) -> Tensor;
        tally(routed: &Routed, starts: &[u32]) -> Tensor;
        dispatch(x: &Tensor, routed: &Routed) -> Tensor;
        combine(sorted: &Tensor, routed: &Routed, is_weighted: bool) -> Tensor;
        combine_backward(dy: &Tensor, sorted: &Tensor, routed: &Routed) -> [Tensor; 2];
        grouped_dropout(x: &Tensor, dropout: &Dropout, sites: &[Key], routed: &Routed) -> Tensor;
        grouped_dequantize(words: &Stack, layout: nf4::Layout) -> Stack;
        grouped_linear(x: &Tensor, weights: &Stack, biases: Option<&Stack>, onto: Option<&Tensor>, routed: &Routed) -> Tensor;
        grouped_input_grad(dy: &Tensor, weights: &Stack, routed: &Routed) -> Tensor;
        grouped_weight_grad(dy: &Tensor, x: &Tensor, grads: &Stack, routed: &Routed) -> ();
        grouped_bias_grad(dy: &Tensor, grads: &Stack, routed: &Routed) -> ();
    }
}
