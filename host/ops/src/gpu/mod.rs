//! The tuned GPU form of every op: which kernel of `kernels/` runs, on what, with how many threads.
//! It needs no CUDA to compile.

mod attention;
mod convolution;
mod driver;
mod experts;
mod launching;
mod loss;
mod matmul;
mod optimizer;
mod recurrence;

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use recipec_graph::{ActivationSettings, NormSettings, nf4};
use recipec_plan::schema::{Activation, NormKind};

use self::Argument::{Float, In, Int, Out};
use self::attention::Flash;
pub use self::driver::{Argument, Driver, Gemm, Gpu, Launch, Operand, Projection};
use self::launching::{PACK, THREADS, Tables, WARP, count, input, int, output};
use self::matmul::{Matrix, Store};
use crate::backend::in_precision;
use crate::{
    AdamState, AdamStep, Attended, AttentionGradients, AttentionShape, Backend, ByteAdamState,
    Dropout, Factors, GroupedKernels, HeadLosses, Kernels, LossShape, Need, Portable,
    RecurrenceInputs, RecurrenceShape, Rotation, Stack,
};

/// Blocks enough to keep the largest GPU's memory busy.
const BUSY_BLOCKS: usize = 512;

/// `driver` must have the kernels that were compiled for `dtype`.
pub fn backend(driver: impl Driver, dtype: DType) -> Backend {
    let device = driver.device().clone();
    let portable = in_precision(Portable, dtype);
    let kernels = TunedGpu {
        driver,
        dtype,
        portable,
        indices: Tables::new(),
        keys: Tables::new(),
        frequencies: Tables::new(),
    };
    Backend::portable(device, dtype).with_tuned(Arc::new(kernels))
}

struct TunedGpu<D> {
    driver: D,
    dtype: DType,
    portable: Arc<dyn Kernels>,
    indices: Tables<u32>,
    keys: Tables<i64>,
    frequencies: Tables<f32>,
}

/// As `kernels/activation.cu` numbers them.
fn activation_arguments(kind: ActivationSettings) -> [Argument<'static>; 2] {
    let number = Int(match kind.function {
        Activation::Gelu => 0,
        Activation::GeluTanh => 1,
        Activation::QuickGelu => 2,
        Activation::Relu => 3,
        Activation::Silu => 4,
        Activation::Relu2 => 5,
        Activation::Sigmoid => 6,
        Activation::Tanh => 7,
        Activation::Identity => 8,
    });
    [number, Float(kind.limit.unwrap_or(0.0))]
}

impl<D: Driver> TunedGpu<D> {
    /// A thread for each pack of `like`. The number of its numbers follows `pointers`.
    fn launch_flat(
        &self,
        kernel: &str,
        like: &Tensor,
        pointers: &[Argument],
        settings: &[Argument],
    ) -> Result<()> {
        let numbers = like.elem_count();
        self.launch_packs(kernel, (1, numbers), &[pointers, &[count(numbers)], settings].concat())
    }

    /// A warp for each row of `x`.
    fn launch_norm(
        &self,
        kernel: &str,
        x: &Tensor,
        pointers: [Argument; 6],
        norm: NormSettings,
    ) -> Result<()> {
        let (rows, width) = x.dims2()?;
        let settings = [
            count(rows),
            int(width)?,
            Float(norm.eps as f32),
            Int((norm.kind == NormKind::Layer).into()),
            Float(norm.offset),
        ];
        self.launch_threads(kernel, rows * WARP, &[&pointers[..], &settings].concat())
    }

    /// `normed` is a norm's input with its rows' statistics.
    fn add_column_sums(
        &self,
        grad: &Tensor,
        dy: &Tensor,
        normed: Option<(&Tensor, &Tensor)>,
    ) -> Result<()> {
        let (rows, width) = dy.dims2()?;
        let (x, statistics) = normed.unzip();
        let across = width.div_ceil(WARP * PACK);
        let slices = (BUSY_BLOCKS / across).clamp(1, 128).min(rows.div_ceil(4 * THREADS / WARP));
        let sums = self.empty_f32(slices * width)?;
        let arguments = [output(&sums), input(dy), In(x), In(statistics), count(rows), int(width)?];
        self.launch(
            "sum_columns",
            [across, slices],
            THREADS,
            THREADS * PACK * size_of::<f32>(),
            &arguments,
        )?;
        self.launch_threads(
            "add_partial_sums",
            width,
            &[output(grad), input(&sums), int(slices)?, int(width)?],
        )
    }

    /// A factor for each row, if they differ, and one for all.
    fn device_factors(&self, factors: Factors) -> Result<(Option<Tensor>, f32)> {
        Ok(match factors {
            Factors::Same(factor) => (None, factor),
            Factors::EachRow(factors) => (Some(self.driver.upload(factors)?), 1.0),
        })
    }

    fn copy_rows(
        &self,
        table: &Tensor,
        ids: Option<&Tensor>,
        dims: (usize, usize),
    ) -> Result<Tensor> {
        let out = self.empty(dims)?;
        let arguments = [output(&out), input(table), In(ids), count(dims.0), int(dims.1)?];
        self.launch_packs("gather_rows", dims, &arguments).map(|()| out.clone())
    }

    /// Writes these `columns` of `x` to those of `out` from `start` on.
    fn copy_columns(
        &self,
        out: &Tensor,
        start: usize,
        x: &Tensor,
        columns: Range<usize>,
    ) -> Result<()> {
        let (rows, width) = (x.dim(0)?, columns.len());
        let sizes =
            [int(width)?, int(out.dim(1)?)?, int(start)?, int(x.dim(1)?)?, int(columns.start)?];
        let arguments = [&[output(out), input(x), count(rows)][..], &sizes].concat();
        self.launch_packs("copy_columns", (rows, width), &arguments)
    }

    /// `left × right`, added onto `start` if there is one.
    fn product(
        &self,
        left: &Tensor,
        right: Matrix,
        columns: usize,
        start: Option<Tensor>,
    ) -> Result<Tensor> {
        let (out, store) = match start {
            Some(start) => (start, Store::Add),
            None => (self.empty((left.dim(0)?, columns))?, Store::Overwrite),
        };
        self.matmul(Matrix::of(&out)?, Matrix::of(left)?, right, store)?;
        Ok(out)
    }
}

impl<D: Driver> Kernels for TunedGpu<D> {
    fn lacks(&self, need: &Need) -> Option<String> {
        match *need {
            Need::Attention { head_dim, value_dim, has_bias, has_softcap, .. } => {
                Flash::choose([head_dim, value_dim], has_bias, has_softcap, self.dtype).err()
            }
            Need::Recurrence(settings) => recurrence::width_for(settings.key_dim).err(),
            _ => None,
        }
    }

    fn grouped(&self) -> Option<&dyn GroupedKernels> {
        (self.dtype == DType::BF16).then_some(self)
    }

    fn input(&self, numbers: Vec<f32>, shape: (usize, usize), _: &Device) -> Result<Tensor> {
        self.cast(&self.driver.upload(&numbers)?.reshape(shape)?, self.dtype)
    }

    fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        if x.dtype() == dtype {
            return Ok(x.clone());
        }
        let out = self.driver.empty(x.shape().clone(), dtype)?;
        let kernel = if dtype == DType::F32 { "to_f32" } else { "from_f32" };
        self.launch_flat(kernel, x, &[output(&out), input(x)], &[])?;
        Ok(out)
    }

    fn set_rows(&self, target: &Tensor, first: usize, rows: &Tensor) -> Result<()> {
        self.driver.copy(&target.narrow(0, first, rows.dim(0)?)?, rows)
    }

    fn put_rows(&self, target: &Tensor, places: &[u32], rows: &Tensor) -> Result<()> {
        let (dims, places) = (rows.dims2()?, self.table(places)?);
        let arguments = [output(target), input(rows), input(&places), count(dims.0), int(dims.1)?];
        self.launch_packs("put_rows", dims, &arguments)
    }

    fn join_rows(&self, parts: &[Tensor]) -> Result<Tensor> {
        let rows = parts.iter().map(|part| part.dim(0)).sum::<Result<usize>>()?;
        let out = self.empty((rows, parts[0].dim(1)?))?;
        let mut first = 0;
        for part in parts {
            self.set_rows(&out, first, part)?;
            first += part.dim(0)?;
        }
        Ok(out)
    }

    fn slice_columns(&self, x: &Tensor, columns: Range<usize>) -> Result<Tensor> {
        let out = self.empty((x.dim(0)?, columns.len()))?;
        self.copy_columns(&out, 0, x, columns)?;
        Ok(out)
    }

    fn join_columns(&self, parts: &[Tensor]) -> Result<Tensor> {
        let width = parts.iter().map(|part| part.dim(1)).sum::<Result<usize>>()?;
        let out = self.empty((parts[0].dim(0)?, width))?;
        let mut start = 0;
        for part in parts {
            self.copy_columns(&out, start, part, 0..part.dim(1)?)?;
            start += part.dim(1)?;
        }
        Ok(out)
    }

    fn zero(&self, x: &Tensor) -> Result<()> {
        self.driver.zero(x)
    }

    fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        if bias.is_some()
            && let Some(mut results) = self.project_together(x, &[(weight, bias)], None)?
        {
            return Ok(results.remove(0));
        }
        let (rows, outputs) = (x.dim(0)?, weight.dim(0)?);
        let start = bias.map(|bias| self.copy_rows(bias, None, (rows, outputs))).transpose()?;
        self.product(x, Matrix::of(weight)?.t(), outputs, start)
    }

    fn linears(&self, x: &Tensor, layers: &[(&Tensor, Option<&Tensor>)]) -> Result<Vec<Tensor>> {
        let apart = || layers.iter().map(|&(weight, bias)| self.linear(x, weight, bias)).collect();
        self.project_together(x, layers, None)?.map_or_else(apart, Ok)
    }

    fn linear_activated(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<[Tensor; 2]> {
        if kind == Activation::GeluTanh.into() {
            let inner = self.empty((x.dim(0)?, weight.dim(0)?))?;
            if let Some(mut results) = self.project_together(x, &[(weight, bias)], Some(&inner))? {
                return Ok([inner, results.remove(0)]);
            }
        }
        let inner = self.linear(x, weight, bias)?;
        Ok([inner.clone(), self.activation(&inner, None, kind)?])
    }

    fn linear_onto(&self, x: &Tensor, weight: &Tensor, onto: Tensor) -> Result<Tensor> {
        self.product(x, Matrix::of(weight)?.t(), weight.dim(0)?, Some(onto))
    }

    fn linear_input_grad(
        &self,
        dy: &Tensor,
        weight: &Tensor,
        onto: Option<Tensor>,
    ) -> Result<Tensor> {
        self.product(dy, Matrix::of(weight)?, weight.dim(1)?, onto)
    }

    fn linear_weight_grad(&self, dy: &Tensor, x: &Tensor, grad: &Tensor) -> Result<()> {
        self.matmul(Matrix::of(grad)?, Matrix::of(dy)?.t(), Matrix::of(x)?, Store::Add)
    }

    fn bias_grad(&self, dy: &Tensor, grad: &Tensor) -> Result<()> {
        self.add_column_sums(grad, dy, None)
    }

    fn norm(
        &self,
        x: &Tensor,
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<Tensor> {
        let out = self.empty(x.shape())?;
        let pointers = [output(&out), Out(None), input(x), In(None), input(scale), In(bias)];
        self.launch_norm("normalise", x, pointers, norm)?;
        Ok(out)
    }

    fn add_norm(
        &self,
        [a, b]: [&Tensor; 2],
        scale: &Tensor,
        bias: Option<&Tensor>,
        norm: NormSettings,
    ) -> Result<[Tensor; 2]> {
        let sum = self.empty(a.shape())?;
        let out = self.empty(a.shape())?;
        let pointers = [output(&out), output(&sum), input(a), input(b), input(scale), In(bias)];
        self.launch_norm("normalise", a, pointers, norm)?;
        Ok([sum, out])
    }

    fn norm_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        scale: &Tensor,
        norm: NormSettings,
        residual: Option<&Tensor>,
        grad: Option<&Tensor>,
    ) -> Result<Tensor> {
        let dx = self.empty(x.shape())?;
        let statistics = self.empty_f32(2 * x.dim(0)?)?;
        let pointers =
            [output(&dx), output(&statistics), input(dy), input(x), input(scale), In(residual)];
        self.launch_norm("normalise_backward", x, pointers, norm)?;
        if let Some(grad) = grad {
            self.add_column_sums(grad, dy, Some((x, &statistics)))?;
        }
        Ok(dx)
    }

    fn activation(
        &self,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<Tensor> {
        let out = self.empty(x.shape())?;
        self.launch_flat(
            "activate",
            x,
            &[output(&out), input(x), In(factor)],
            &activation_arguments(kind),
        )?;
        Ok(out)
    }

    fn activation_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        factor: Option<&Tensor>,
        kind: ActivationSettings,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let dx = self.empty(x.shape())?;
        let dfactor = factor.map(|_| self.empty(x.shape())).transpose()?;
        let pointers = [output(&dx), Out(dfactor.as_ref()), input(dy), input(x), In(factor)];
        self.launch_flat("activate_backward", x, &pointers, &activation_arguments(kind))?;
        Ok((dx, dfactor))
    }

    fn clamp(&self, x: &Tensor, dy: Option<&Tensor>, bounds: [f32; 2]) -> Result<Tensor> {
        let out = self.empty(x.shape())?;
        self.launch_flat(
            "clamp_between",
            x,
            &[output(&out), input(x), In(dy)],
            &bounds.map(Float),
        )?;
        Ok(out)
    }

    fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let out = self.empty(a.shape())?;
        self.launch_flat("add", a, &[output(&out), input(a), input(b)], &[])?;
        Ok(out)
    }

    fn scale_rows(&self, x: &Tensor, factors: Factors) -> Result<Tensor> {
        let (dims, out) = (x.dims2()?, self.empty(x.shape())?);
        let (each, same) = self.device_factors(factors)?;
        let arguments =
            [output(&out), input(x), In(each.as_ref()), Float(same), count(dims.0), int(dims.1)?];
        self.launch_packs("scale_rows", dims, &arguments)?;
        Ok(out)
    }

    fn dot_rows(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (rows, width) = a.dims2()?;
        let out = self.empty_f32(rows)?;
        self.launch_threads(
            "dot_rows",
            rows * WARP,
            &[output(&out), input(a), input(b), count(rows), int(width)?],
        )?;
        Ok(out)
    }

    fn dropout(&self, x: &Tensor, dropout: &Dropout) -> Result<Tensor> {
        let dims = x.dims2()?;
        let dropout = self.device_dropout(Some(dropout))?;
        let out = self.empty(dims)?;
        let own = [output(&out), input(x), count(dims.0), int(dims.1)?];
        self.launch_packs("drop_out", dims, &[own, dropout.arguments()].concat())?;
        Ok(out)
    }

    fn gather_rows(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        self.copy_rows(table, Some(&self.table(rows)?), (rows.len(), table.dim(1)?))
    }

    fn gather_rows_grad(&self, dy: &Tensor, rows: &[u32], grad: &Tensor) -> Result<()> {
        let mut order: Vec<u32> = (0..rows.len() as u32).collect();
        order.sort_by_key(|&row| rows[row as usize]);
        let mut starts = vec![0];
        for group in order.chunk_by(|&a, &b| rows[a as usize] == rows[b as usize]) {
            starts.push(starts[starts.len() - 1] + group.len() as u32);
        }
        let dims = (starts.len() - 1, grad.dim(1)?);
        let ids = self.table(rows)?;
        let order = self.table(&order)?;
        let starts = self.table(&starts)?;
        let arguments = [
            output(grad),
            input(dy),
            input(&ids),
            input(&order),
            input(&starts),
            count(dims.0),
            int(dims.1)?,
        ];
        self.launch_packs("scatter_rows", dims, &arguments)
    }

    fn rotate(&self, x: &Tensor, rotation: &Rotation, reverse: bool) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let half = rotation.frequencies.len();
        let out = self.empty(x.shape())?;
        let positions = self.table(&rotation.positions)?;
        let frequencies = self.frequencies.on_device(&self.driver, &rotation.frequencies)?;
        let axes = rotation.axes.as_ref().map(|axes| self.table(axes)).transpose()?;
        let other = rotation.other.as_ref();
        let other_rows = other.map(|other| self.table(&other.rows)).transpose()?;
        let others = other
            .map(|other| self.frequencies.on_device(&self.driver, &other.frequencies))
            .transpose()?;
        let pointers = [
            output(&out),
            input(x),
            input(&positions),
            In(axes.as_ref()),
            input(&frequencies),
            In(other_rows.as_ref()),
            In(others.as_ref()),
        ];
        let Rotation { head_dim, is_interleaved, magnitude, .. } = *rotation;
        let heads = width / head_dim;
        let direction = if reverse { -1.0 } else { 1.0 };
        let mut arguments = [
            &pointers[..],
            &[count(rows), int(heads)?, int(half)?, Float(direction), Float(magnitude)],
        ]
        .concat();
        if head_dim == 2 * half && !is_interleaved {
            self.launch_packs("rotate", (rows, half), &arguments)?;
        } else {
            arguments.extend([int(head_dim)?, Int(is_interleaved.into())]);
            self.launch_threads("rotate_pairs", rows * heads * head_dim.div_ceil(2), &arguments)?;
        }
        Ok(out)
    }

    fn attention(&self, qkv: [&Tensor; 3], shape: &AttentionShape) -> Result<Attended> {
        match Flash::of(shape, self.dtype) {
            Ok(form) => self.flash_forward(qkv, shape, form),
            Err(_) => self.portable.attention(qkv, shape),
        }
    }

    fn attention_backward(
        &self,
        dy: &Tensor,
        qkv: [&Tensor; 3],
        saved: &[Tensor],
        shape: &AttentionShape,
    ) -> Result<AttentionGradients> {
        match Flash::of(shape, self.dtype) {
            Ok(form) => self.flash_backward(dy, qkv, saved, shape, form),
            Err(_) => self.portable.attention_backward(dy, qkv, saved, shape),
        }
    }

    fn convolve(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        positions: &[u32],
    ) -> Result<Tensor> {
        self.launch_convolution("convolve", x, weight, bias, positions)
    }

    fn convolve_backward(
        &self,
        dy: &Tensor,
        x: &Tensor,
        weight: &Tensor,
        positions: &[u32],
        grad: Option<&Tensor>,
    ) -> Result<Tensor> {
        if let Some(grad) = grad {
            self.add_taps_grad(grad, dy, x, positions)?;
        }
        self.launch_convolution("convolve_back", dy, weight, None, positions)
    }

    fn recurrence(
        &self,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
        state: Option<&Tensor>,
    ) -> Result<Tensor> {
        match recurrence::width_for(shape.settings.key_dim) {
            Ok(width) => self.recur(inputs, shape, state, width),
            Err(_) => self.portable.recurrence(inputs, shape, state),
        }
    }

    fn recurrence_backward(
        &self,
        dy: &Tensor,
        inputs: &RecurrenceInputs<Tensor>,
        shape: &RecurrenceShape,
    ) -> Result<RecurrenceInputs<Tensor>> {
        match recurrence::width_for(shape.settings.key_dim) {
            Ok(width) => self.recur_back(dy, inputs, shape, width),
            Err(_) => self.portable.recurrence_backward(dy, inputs, shape),
        }
    }

    fn head_loss(
        &self,
        x: &Tensor,
        weight: &Tensor,
        shape: &LossShape,
        grad: Option<&Tensor>,
    ) -> Result<HeadLosses> {
        self.chunked_loss(x, weight, shape, grad)
    }

    fn move_gradient(&self, part: &Tensor, grad: &Tensor) -> Result<()> {
        self.launch_flat("move_gradient", grad, &[output(grad), output(part)], &[])
    }

    fn squared_norm(&self, tensors: &[&Tensor]) -> Result<f64> {
        Ok(self.partial_squares(tensors)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum())
    }

    fn adamw(&self, state: AdamState, step: &AdamStep) -> Result<()> {
        self.launch_adamw(state, step)
    }

    fn adamw_8bit(&self, state: ByteAdamState, step: &AdamStep, first: usize) -> Result<()> {
        self.launch_adamw_8bit(state, step, first)
    }

    fn mix(&self, target: &Tensor, own: f32, other: &Tensor, factor: f32) -> Result<()> {
        self.launch_flat(
            "mix",
            target,
            &[output(target), input(other)],
            &[Float(own), Float(factor)],
        )
    }

    fn multiply(&self, factors: [&Tensor; 2], are_transposed: [bool; 2]) -> Result<Tensor> {
        self.multiply_in_f32(factors, are_transposed)
    }

    fn unit_norm(&self, x: &Tensor, least: f32) -> Result<Tensor> {
        self.launch_unit_norm(x, least)
    }

    fn dequantize(&self, words: &Tensor, layout: nf4::Layout) -> Result<Tensor> {
        let one = Stack { first: words.clone(), stride: 0, count: 1 };
        Ok(self.grouped_dequantize(&one, layout)?.first)
    }
}
