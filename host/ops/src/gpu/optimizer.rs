//! The launches of `kernels/optimizer.cu`.

use candle_core::{DType, Result, Tensor};
use recipec_plan::optimizer_state::BLOCK;

use super::Argument::{Float, Out, Unsigned};
use super::launching::{PACK, THREADS, WARP, count, input, int, output};
use super::{BUSY_BLOCKS, Driver, TunedGpu};
use crate::{AdamState, AdamStep, ByteAdamState, byte_moments};

const SHARED_BYTES: usize = THREADS / WARP * size_of::<f32>();

impl<D: Driver> TunedGpu<D> {
    /// Numbers that add up to the squared norm.
    pub(super) fn partial_squares(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        let blocks = |x: &&Tensor| x.elem_count().div_ceil(4 * THREADS * PACK).min(BUSY_BLOCKS);
        let sums = self.empty_f32(tensors.iter().map(blocks).sum())?;
        let mut start = 0;
        for x in tensors {
            let own = sums.narrow(0, start, blocks(x))?;
            let arguments = [output(&own), input(x), count(x.elem_count())];
            self.launch("sum_squares", [blocks(x), 1], THREADS, SHARED_BYTES, &arguments)?;
            start += blocks(x);
        }
        Ok(sums)
    }

    pub(super) fn launch_unit_norm(&self, x: &Tensor, least: f32) -> Result<Tensor> {
        let sums = self.partial_squares(&[x])?;
        let out = self.driver.empty(x.shape().clone(), DType::F32)?;
        let pointers = [output(&out), input(x), input(&sums)];
        self.launch_flat("divide_by_norm", x, &pointers, &[int(sums.elem_count())?, Float(least)])?;
        Ok(out)
    }

    pub(super) fn launch_adamw(&self, state: AdamState, step: &AdamStep) -> Result<()> {
        let AdamState { weight, grad, first_moment, second_moment, rounded } = state;
        let pointers = [
            output(weight),
            output(grad),
            output(first_moment),
            output(second_moment),
            Out(rounded),
        ];
        self.launch_flat("adamw", weight, &pointers, &step.factors().map(Float))
    }

    pub(super) fn launch_adamw_8bit(
        &self,
        state: ByteAdamState,
        step: &AdamStep,
        first: usize,
    ) -> Result<()> {
        const { assert!(BLOCK == WARP * PACK, "a warp takes a block") };
        let ByteAdamState { weight, grad, codes, scales, rounded } = state;
        let tensors = [weight, grad, codes[0], codes[1], scales[0], scales[1]].map(output);
        let key = Unsigned(byte_moments::rounding_key(step).wrapping_add(first as u32));
        let settings = [&[key][..], &step.factors().map(Float)].concat();
        self.launch_flat("adamw_8bit", weight, &[&tensors[..], &[Out(rounded)]].concat(), &settings)
    }
}
