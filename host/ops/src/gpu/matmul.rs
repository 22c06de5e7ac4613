//! Products of matrices that lie row by row, put to a BLAS that counts by columns.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::launching::narrowed;
use super::{Driver, Gemm, Operand, Projection, TunedGpu};
use crate::Stack;
use crate::stack::ALIGNMENT;

#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    numbers: &'a Tensor,
    offset: usize,
    /// As it is used, after any transposition.
    dims: (usize, usize),
    stride: usize,
    is_transposed: bool,
}

impl<'a> Matrix<'a> {
    pub fn of(numbers: &'a Tensor) -> Result<Self> {
        Self::first_columns(numbers, numbers.dim(1)?)
    }

    pub fn first_columns(numbers: &'a Tensor, columns: usize) -> Result<Self> {
        let (rows, stride) = numbers.dims2()?;
        Ok(Self { numbers, offset: 0, dims: (rows, columns), stride, is_transposed: false })
    }

    pub fn t(self) -> Self {
        Self { dims: (self.dims.1, self.dims.0), is_transposed: !self.is_transposed, ..self }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        let offset = self.offset + rows.start * if self.is_transposed { 1 } else { self.stride };
        Self { offset, dims: (rows.len(), self.dims.1), ..self }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.t().rows(columns).t()
    }

    fn operand(self) -> Result<Operand<'a>> {
        let Self { numbers, offset, is_transposed, .. } = self;
        Ok(Operand { numbers, offset, stride: narrowed(self.stride)?, is_transposed })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Store {
    Overwrite,
    Add,
}

impl<D: Driver> TunedGpu<D> {
    pub(super) fn multiply_in_f32(
        &self,
        factors: [&Tensor; 2],
        are_transposed: [bool; 2],
    ) -> Result<Tensor> {
        let factor = |side: usize| {
            Matrix::of(factors[side])
                .map(|plain| if are_transposed[side] { plain.t() } else { plain })
        };
        let (a, b) = (factor(0)?, factor(1)?);
        let out = self.driver.empty((a.dims.0, b.dims.1).into(), DType::F32)?;
        self.matmul(Matrix::of(&out)?, a, b, Store::Overwrite)?;
        Ok(out)
    }

    /// The layers' results in one launch, with their biases, or `None` if that cannot be done.
    pub(super) fn project_together(
        &self,
        x: &Tensor,
        layers: &[(&Tensor, Option<&Tensor>)],
        before_gelu: Option<&Tensor>,
    ) -> Result<Option<Vec<Tensor>>> {
        let mut stored = layers.to_vec();
        stored.sort_by_key(|(weight, _)| weight.layout().start_offset());
        let weights = Stack::of(&Vec::from_iter(stored.iter().map(|layer| layer.0)));
        let biases = Stack::of(&Vec::from_iter(stored.iter().filter_map(|layer| layer.1)));
        let suits = self.dtype == DType::BF16
            && x.layout().start_offset().is_multiple_of(ALIGNMENT)
            && biases
                .as_ref()
                .map_or(layers.iter().all(|it| it.1.is_none()), |it| it.count == layers.len());
        let Some(weights) = weights.filter(|_| suits) else { return Ok(None) };
        let out = self.empty((layers.len(), x.dim(0)?, weights.first.dim(0)?))?;
        if !self.driver.project(&Projection { x, weights, biases, out: &out, before_gelu })? {
            return Ok(None);
        }
        let place = |weight: &Tensor| {
            stored
                .partition_point(|it| it.0.layout().start_offset() < weight.layout().start_offset())
        };
        layers.iter().map(|(weight, _)| out.get(place(weight))).collect::<Result<_>>().map(Some)
    }

    /// BLAS sees each matrix as its transpose, so it is asked for `outᵀ = rightᵀ × leftᵀ`.
    pub(super) fn matmul(
        &self,
        out: Matrix,
        left: Matrix,
        right: Matrix,
        store: Store,
    ) -> Result<()> {
        let ((rows, columns), inner) = (out.dims, left.dims.1);
        if left.dims.0 != rows || right.dims != (inner, columns) {
            candle_core::bail!("{:?} × {:?} is not {:?}", left.dims, right.dims, out.dims);
        }
        self.driver.gemm(&Gemm {
            sizes: [narrowed(columns)?, narrowed(rows)?, narrowed(inner)?],
            a: right.operand()?,
            b: left.operand()?,
            c: out.operand()?,
            accumulates: store == Store::Add,
        })
    }
}
