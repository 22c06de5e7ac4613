//! What a backend must provide.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings, nf4};

use crate::{Dropout, GroupedKernels, Mask, Need, RecurrenceInputs, RecurrenceShape, Rotation};

/// The forward and backward computations of every op.
///
/// Tensors are contiguous and have at least one row. `dy` is the gradient of an op's output. A
/// `grad` argument is a parameter's gradient, which is added to in place, in an order that does
/// not depend on thread timing. It must not share storage with another argument.
///
/// Activations and weights are all f32 or all bf16. Parameters' gradients, losses and the
/// optimizer's state are always f32, and so is every sum on the way.
pub trait Kernels: Send + Sync {
    /// Why these kernels leave `need` to its portable form, if they do.
    fn lacks(&self, _need: &Need) -> Option<String> {
        None
    }

    /// Present where experts can be routed and run without waiting for the device.
    fn grouped(&self) -> Option<&dyn GroupedKernels> {
        None
    }

    /// A matrix of f32 numbers from the host.
    fn input(&self, numbers: Vec<f32>, shape: (usize, usize), device: &Device) -> Result<Tensor> {
        Tensor::from_vec(numbers, shape, device)
    }

    /// Between f32 and the activations' type. If it has that type, it is the very same tensor.
    fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        x.to_dtype(dtype)
    }
    /// Overwrites the rows of `target` from number `first` on.
    fn set_rows(&self, target: &Tensor, first: usize, rows: &Tensor) -> Result<()> {
        target.slice_set(rows, 0, first)
    }
    /// Overwrites a row of `target` with each of `rows`. No place is named twice.
    fn put_rows(&self, target: &Tensor, places: &[u32], rows: &Tensor) -> Result<()> {
        let mut done = 0;
        for run in places.chunk_by(|a, b| a + 1 == *b) {
            self.set_rows(target, run[0] as usize, &rows.narrow(0, done, run.len())?)?;
            done += run.len();
        }
        Ok(())
    }

    /// Of at least one matrix of activations.
    fn join_rows(&self, parts: &[Tensor]) -> Result<Tensor> {
        Tensor::cat(parts, 0)
    }
    fn slice_columns(&self, x: &Tensor, columns: Range<usize>) -> Result<Tensor> {
        x.narrow(1, columns.start, columns.len())?.contiguous()
    }
    /// Of at least one matrix of activations.
    fn join_columns(&self, parts: &[Tensor]) -> Result<Tensor> {
        Tensor::cat(parts, 1)?.contiguous()
    }
    fn zero(&self, x: &Tensor) -> Result<()> {
        x.zero_set()
    }

    /// The matrix that these words stand for.
    fn dequantize(&self, words: &Tensor, layout: nf4::Layout) -> Result<Tensor>;

    /// `x · weightᵀ + bias`.
    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor>;
    /// The same for each of several weights of one shape, with their biases.
    fn linears(&self, x: &Tensor, layers: &[(&Tensor, Option<&Tensor>)]) -> Result<Vec<Tensor>> {
        layers.iter().map(|&(weight, bias)| self.linear(x, weight, bias)).collect()
    }

    /// `linear`, and its activation.
    fn linear_activated(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<[Tensor; 2]> {
        let inner = self.linear(x, weight, bias)?;
        let activated = self.activation(&inner, None, kind)?;
        Ok([inner, activated])
    }

    /// `x · weightᵀ + onto`, which may be overwritten.
    fn linear_onto(&self, x: &Tensor, weight: &Tensor, onto: Tensor) -> Result<Tensor> {
        self.add(&onto, &self.linear(x, weight, None)?)
    }
    /// `dy · weight`, plus `onto`, which may be overwritten.
    fn linear_input_grad(
        &self,
        dy: &Tensor,
        weight: &Tensor,
        onto: Option<Tensor>,
    ) -> Result<Tensor>;
    fn linear_weight_grad(&self, dy: &Tensor, x: &Tensor, grad: &Tensor) -> Result<()>;
    fn bias_grad(&self, dy: &Tensor, grad: &Tensor) -> Result<()>;

    fn norm(
        &self,
        x: &Tensor,
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<Tensor>;
    /// `a + b`, and its norm.
    fn add_norm(
        &self,
        [a, b]: [&Tensor; 2],
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<[Tensor; 2]> {
        let sum = self.add(a, b)?;
        let normed = self.norm(&sum, scale, bias, norm)?;
        Ok([sum, normed])
    }
    /// The gradient of `x`, plus `residual`. `grad` is the scale's.
    fn norm_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        scale: &Tensor,
        norm: NormSettings,
        residual: Option<&Tensor>,
        grad: Option<&Tensor>,
    ) -> Result<Tensor>;

    /// `activation(x) × factor`.
    fn activation(
        &self,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<Tensor>;
    /// The gradients of `x` and of `factor`.
    fn activation_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<(Tensor, Option<Tensor>)>;

    /// With `dy` it is the backward pass, which keeps that where `x` is within the bounds.
    fn clamp(&self, x: &Tensor, dy: Option<&Tensor>, bounds: [f32; 2]) -> Result<Tensor>;
    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor>;
    /// Its own backward pass too.
    fn scale_rows(&self, x: &Tensor, factors: Factors) -> Result<Tensor>;
    /// The product of each row of `a` with the same row of `b`, in f32.
    fn dot_rows(&self, a: &Tensor, b: &Tensor) -> Result<Tensor>;
    /// Its own backward pass too.
    fn dropout(&self, x: &Tensor, dropout: &Dropout) -> Result<Tensor>;

    fn gather_rows(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor>;
    fn gather_rows_grad(&self, dy: &Tensor, rows: &[u32], grad: &Tensor) -> Result<()>;

    /// Turns every head of each row. The backward pass is the turn in `reverse`.
    fn rotate(&self, x: &Tensor, rotation: &Rotation, reverse: bool) -> Result<Tensor>;

    /// Takes queries, keys and values, each with its heads side by side in a row.
    fn attention(&self, qkv: [&Tensor; 3], shape: &AttentionShape) -> Result<Attended>;
    fn attention_backward(
        &self,
        dy: &Tensor,
        qkv: [&Tensor; 3],
        saved: &[Tensor],
        shape: &AttentionShape,
    ) -> Result<AttentionGradients>;

    /// Causal and depthwise. `weight` has a row for each column, and its last tap is for a row's own
    /// number. A row mixes in no more earlier rows than its position counts.
    fn convolve(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        positions: &[u32],
    ) -> Result<Tensor>;
    /// The gradient of `x`. `grad` is the weight's.
    fn convolve_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        positions: &[u32],
        grad: Option<&Tensor>,
    ) -> Result<Tensor>;

    /// With a `state` there is one sequence, which starts from it and leaves its last one there.
    fn recurrence(
        &self,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
        state: Option<&Tensor>,
    ) -> Result<Tensor>;
    fn recurrence_backward(
        &self,
        dy: &Tensor,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
    ) -> Result<RecurrenceInputs<Tensor>>;

    /// The losses of the logits `x · weightᵀ`, which exist only a chunk of rows at a time.
    fn head_loss(
        &self,
        x: &Tensor,
        weight: &Tensor,
        shape: &LossShape,
        grad: Option<&Tensor>,
    ) -> Result<HeadLosses>;

    /// Adds `part` to `grad`, and zeroes it.
    fn move_gradient(&self, part: &Tensor, grad: &Tensor) -> Result<()> {
        grad.slice_set(&(grad + part)?, 0, 0)?;
        part.zero_set()
    }
    /// Over all the tensors, which are f32. The only op that waits for the device.
    fn squared_norm(&self, tensors: &[&Tensor]) -> Result<f64>;
    /// Updates the weight and its moments in place, and zeroes the gradient.
    fn adamw(&self, state: AdamState, step: &AdamStep) -> Result<()>;

    /// The same for moments in bytes. `first` is the place of the first number in its tensor.
    fn adamw_8bit(&self, state: ByteAdamState, step: &AdamStep, first: usize) -> Result<()>;

    /// `target = own × target + factor × other`, in f32.
    fn mix(&self, target: &Tensor, own: f32, other: &Tensor, factor: f32) -> Result<()>;

    /// `a · b` in f32, with either of them transposed first.
    fn multiply(&self, factors: [&Tensor; 2], are_transposed: [bool; 2]) -> Result<Tensor>;

    /// An f32 matrix over its Euclidean norm, or over `least` if that is more.
    fn unit_norm(&self, x: &Tensor, least: f32) -> Result<Tensor>;
}

#[derive(Clone, Copy, Debug)]
pub enum Factors<'a> {
    Same(f32),
    EachRow(&'a [f32]),
}

impl Factors<'_> {
    pub(crate) fn of_row(self, row: usize) -> f32 {
        match self {
            Self::Same(factor) => factor,
            Self::EachRow(factors) => factors[row],
        }
    }
}

pub struct AttentionGradients {
    pub qkv: [Tensor; 3],
    pub bias: Option<Tensor>,
    /// With a row for each query, which is still to be summed.
    pub sinks: Option<Tensor>,
}

/// The result of attention, and what else its backward pass wants back.
pub struct Attended {
    pub output: Tensor,
    pub saved: Vec<Tensor>,
}

/// The rows of one sequence. With cached keys there are more keys than queries.
#[derive(Clone, Debug)]
pub struct SequenceRows {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Applies before the bias.
    pub softcap: Option<f32>,
    /// One more score for each head, which has no value.
    pub sinks: Option<Tensor>,
    /// Added to the scores, with a column for each head. Its middle row is for a query's own
    /// position, and those below for the keys after it. It reaches across the longest sequence.
    pub bias: Option<Tensor>,
    pub mask: Mask,
    /// Under a causal mask: runs of the queries' rows that also see their own later keys. They are
    /// in order, and each is within one sequence.
    pub blocks: Vec<Range<usize>>,
    /// They cover the rows of the queries in order, and for a backward pass those of the keys too.
    pub sequences: Vec<SequenceRows>,
    pub dropout: Option<Dropout>,
}

impl AttentionShape {
    /// The row of the bias for a query and the first key of its sequence.
    pub(crate) fn first_distance(bias_rows: usize, sequence: &SequenceRows, query: usize) -> usize {
        bias_rows / 2 - (sequence.keys.len() - sequence.queries.len() + query)
    }

    pub(crate) fn heads_per_key(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The keys that a query attends to, both counted from the start of their sequence. The last
    /// query is at the position of the last key.
    pub(crate) fn visible(&self, sequence: &SequenceRows, query: usize) -> Range<usize> {
        let Mask::Causal { window } = self.mask else { return 0..sequence.keys.len() };
        let end = sequence.keys.len() - sequence.queries.len() + query + 1;
        let row = sequence.queries.start + query;
        let ahead = self.block_of(row).map_or(0, |block| block.end - row - 1);
        end.saturating_sub(window.unwrap_or(end))..end + ahead
    }

    fn block_of(&self, row: usize) -> Option<&Range<usize>> {
        let next = self.blocks.partition_point(|block| block.end <= row);
        self.blocks.get(next).filter(|block| block.contains(&row))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LossShape<'a> {
    /// One for each row.
    pub labels: &'a [u32],
    pub softcap: Option<f32>,
    pub smoothing: f32,
    /// The weight of each row's loss in the gradient; `None` computes no gradients.
    pub weights: Option<Factors<'a>>,
    pub teacher: Option<Teacher<'a>>,
}

/// Another model's logits `x · weightᵀ`. It gives no probability to the ids that it has no row for.
#[derive(Clone, Copy, Debug)]
pub struct Teacher<'a> {
    pub x: &'a Tensor,
    /// With no more rows than the head.
    pub weight: &'a Tensor,
    pub softcap: Option<f32>,
    pub temperature: f32,
    /// Of the divergence in the gradient. The cross-entropy has the rest.
    pub share: f32,
}

/// A number for each row, in f32.
pub struct HeadLosses {
    pub cross_entropy: Tensor,
    /// KL(teacher ‖ head) at the temperature, times its square.
    pub divergence: Option<Tensor>,
    /// The gradient of `x`, if the shape has weights.
    pub dx: Option<Tensor>,
}

#[derive(Clone, Copy)]
pub struct AdamState<'a> {
    pub weight: &'a Tensor,
    pub grad: &'a Tensor,
    pub first_moment: &'a Tensor,
    pub second_moment: &'a Tensor,
    /// Receives the new weight in bf16.
    pub rounded: Option<&'a Tensor>,
}

/// It starts at a block's start. See [`crate::byte_moments`].
#[derive(Clone, Copy)]
pub struct ByteAdamState<'a> {
    pub weight: &'a Tensor,
    pub grad: &'a Tensor,
    /// Of each moment, four to a word.
    pub codes: [&'a Tensor; 2],
    /// Of each moment, one for each block.
    pub scales: [&'a Tensor; 2],
    pub rounded: Option<&'a Tensor>,
}

/// One update, as PyTorch's AdamW defines it.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    /// Counted from 1.
    pub step: u64,
    pub lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient first, to clip it.
    pub gradient_scale: f64,
}

impl AdamStep {
    /// The numbers of a fused update, in the order of `gpu/kernels/optimizer.cu`.
    pub(crate) fn factors(&self) -> [f32; 9] {
        let [beta1, beta2] = self.betas;
        let [correction1, correction2] = self.bias_corrections();
        let decay = 1.0 - self.lr * self.weight_decay;
        let step_size = self.lr / correction1;
        let unbias = correction2.sqrt().recip();
        let (clip, eps) = (self.gradient_scale, self.eps);
        [clip, beta1, 1.0 - beta1, beta2, 1.0 - beta2, decay, step_size, unbias, eps]
            .map(|factor| factor as f32)
    }

    /// What each moment is divided by, to undo its start at zero.
    pub(crate) fn bias_corrections(&self) -> [f64; 2] {
        self.betas.map(|beta| 1.0 - beta.powf(self.step as f64))
    }
}
