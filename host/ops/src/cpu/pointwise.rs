//! Ops that make one pass over their rows.

use candle_core::{Result, Tensor};

use super::number::{Number, convert};
use super::rows::{TASK_NUMBERS, add_to, for_each_row, row};
use super::simd::{dot, vectorised};
use super::storage::{like, produce, read, update};
use crate::{Dropout, Factors};

pub(super) fn add<T: Number>(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (left, right) = (&*read::<T>(a)?, &*read::<T>(b)?);
    like(a, |out| {
        for_each_row(
            out,
            TASK_NUMBERS,
            #[inline(always)]
            |task, out| {
                let start = task * TASK_NUMBERS;
                for ((out, a), b) in out.iter_mut().zip(&left[start..]).zip(&right[start..]) {
                    *out = T::rounded(a.wide() + b.wide());
                }
            },
        );
    })
}

pub(super) fn scale_rows<T: Number>(x: &Tensor, factors: Factors) -> Result<Tensor> {
    let (width, input) = (x.dim(1)?, &*read::<T>(x)?);
    like(x, |out| {
        for_each_row(
            out,
            width,
            #[inline(always)]
            |index, out| {
                let factor = factors.of_row(index);
                for (out, x) in out.iter_mut().zip(row(input, index, width)) {
                    *out = T::rounded(x.wide() * factor);
                }
            },
        );
    })
}

pub(super) fn dot_rows<T: Number>(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let ((rows, width), a, b) = (a.dims2()?, &*read::<T>(a)?, &*read::<T>(b)?);
    produce(rows, |out| {
        for_each_row(
            out,
            1,
            #[inline(always)]
            |index, out| out[0] = dot(row(a, index, width), row(b, index, width)),
        );
        Ok(())
    })
}

pub(super) fn dropout<T: Number>(x: &Tensor, dropout: &Dropout) -> Result<Tensor> {
    let (width, input) = (x.dim(1)?, &*read::<T>(x)?);
    like(x, |out| {
        for_each_row(
            out,
            width,
            #[inline(always)]
            |index, out| {
                let mask = dropout.mask(index, 0);
                for (column, (out, x)) in out.iter_mut().zip(row(input, index, width)).enumerate() {
                    *out = T::rounded(x.wide() * mask.factor(column));
                }
            },
        );
    })
}

pub(super) fn gather_rows<T: Number, Stored: Number>(
    table: &Tensor,
    rows: &[u32],
) -> Result<Tensor> {
    let (width, table) = (table.dim(1)?, &*read::<Stored>(table)?);
    produce::<T>((rows.len(), width), |out| {
        for_each_row(
            out,
            width,
            #[inline(always)]
            |index, out| convert(out, row(table, rows[index] as usize, width)),
        );
        Ok(())
    })
}

pub(super) fn scatter_rows<T: Number>(dy: &Tensor, rows: &[u32], grad: &Tensor) -> Result<()> {
    let (width, dy) = (grad.dim(1)?, &*read::<T>(dy)?);
    update(grad, |grad| {
        vectorised(
            #[inline(always)]
            || {
                for (dy, &target) in dy.chunks(width).zip(rows) {
                    add_to(&mut grad[target as usize * width..][..width], dy);
                }
            },
        );
    })
}
