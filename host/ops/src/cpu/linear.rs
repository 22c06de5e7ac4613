//! Projections. A frozen weight may be in bf16 beside activations in f32.

use candle_core::{Result, Tensor};

use super::matmul::{Store, Threads, matmul};
use super::number::{Number, with_number};
use super::storage::{matrix, matrix_mut, produce, read, write};

/// `x · weight`, or its transpose. The result takes the place of `onto`, and is added to it.
pub(super) fn product<T: Number>(
    x: &Tensor,
    (weight, is_transposed): (&Tensor, bool),
    bias: Option<&Tensor>,
    onto: Option<Tensor>,
) -> Result<Tensor> {
    let (input, bias) = (read::<T>(x)?, bias.map(read::<T>).transpose()?);
    let (input, columns) = (matrix(&input, x.dim(1)?)?, weight.dim(usize::from(!is_transposed))?);
    let multiply = |out: &mut [T], store| {
        with_number!(Weight of weight => {
            let numbers = read::<Weight>(weight)?;
            let plain = matrix(&numbers, weight.dim(1)?)?;
            let factor = if is_transposed { plain.reversed_axes() } else { plain };
            matmul(matrix_mut(out, columns)?, input, factor, store, Threads::All);
        });
        Ok(())
    };
    match onto {
        Some(onto) => write(&onto, |out| multiply(out, Store::Add)).map(|()| onto),
        None => produce((x.dim(0)?, columns), |out| {
            multiply(out, bias.as_deref().map_or(Store::Overwrite, Store::WithBias))
        }),
    }
}

pub(super) fn add_weight_grad<T: Number>(dy: &Tensor, x: &Tensor, grad: &Tensor) -> Result<()> {
    let ((outputs, inputs), dy, x) = (grad.dims2()?, read::<T>(dy)?, read::<T>(x)?);
    write::<f32>(grad, |grad| {
        let (dy, x) = (matrix(&dy, outputs)?, matrix(&x, inputs)?);
        matmul(matrix_mut(grad, inputs)?, dy.t(), x, Store::Add, Threads::All);
        Ok(())
    })
}
