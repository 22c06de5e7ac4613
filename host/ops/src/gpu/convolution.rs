//! Launches the kernels of `kernels/convolution.cu`.

use candle_core::{Result, Tensor};

use super::launching::{count, input, int, output};
use super::{Argument, Driver, TunedGpu};

const MOST_SLICES: usize = 128;

impl<D: Driver> TunedGpu<D> {
    pub(super) fn launch_convolution(
        &self,
        kernel: &str,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        positions: &[u32],
    ) -> Result<Tensor> {
        let (dims, positions) = (x.dims2()?, self.table(positions)?);
        let out = self.empty(dims)?;
        let pointers =
            [output(&out), input(x), input(weight), Argument::In(bias), input(&positions)];
        let sizes = [count(dims.0), int(dims.1)?, int(weight.dim(1)?)?];
        self.launch_packs(kernel, dims, &[&pointers[..], &sizes].concat())?;
        Ok(out)
    }

    pub(super) fn add_taps_grad(
        &self,
        grad: &Tensor,
        dy: &Tensor,
        x: &Tensor,
        positions: &[u32],
    ) -> Result<()> {
        let (rows, (width, taps)) = (positions.len(), grad.dims2()?);
        let slices = rows.div_ceil(32).min(MOST_SLICES);
        let sums = self.empty_f32(slices * width * taps)?;
        let positions = self.table(positions)?;
        let arguments = [
            output(&sums),
            input(dy),
            input(x),
            input(&positions),
            count(rows),
            int(width)?,
            int(taps)?,
            int(slices)?,
        ];
        self.launch_packs("sum_taps", (slices * taps, width), &arguments)?;
        let arguments = [output(grad), input(&sums), int(slices)?, int(width * taps)?];
        self.launch_threads("add_partial_sums", width * taps, &arguments)
    }
}
