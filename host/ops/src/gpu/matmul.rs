//! Products of matrices that lie row by row, put to a BLAS that counts by columns.

use candle_core::{DType, Result, Tensor};

use super::launching::narrowed;
use super::{Driver, Gemm, Operand, TunedGpu};

#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    numbers: &'a Tensor,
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
        Ok(Self { numbers, dims: (rows, columns), stride, is_transposed: false })
    }

    pub fn t(self) -> Self {
        Self { dims: (self.dims.1, self.dims.0), is_transposed: !self.is_transposed, ..self }
    }

    fn operand(self) -> Result<Operand<'a>> {
        let Self { numbers, is_transposed, .. } = self;
        Ok(Operand { numbers, stride: narrowed(self.stride)?, is_transposed })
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
