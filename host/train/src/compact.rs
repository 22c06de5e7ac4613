//! Frozen matrices whose numbers all fit in bf16 are kept so, beside activations in f32. The tuned CPU
//! kernels widen them as they read them, so no result changes.

use candle_core::{DType, Tensor};
use recipec_ops::{Backend, Op};
use recipec_plan::Result;

use crate::compute::compute;

const NUMBERS_AT_ONCE: usize = 1 << 16;

pub(crate) fn takes_compact_weights(backend: &Backend) -> bool {
    backend.device().is_cpu() && backend.is_tuned(Op::Linear) && backend.dtype() == DType::F32
}

/// `value` is in f32, and stays so if bf16 would lose a bit.
pub(crate) fn compacted(backend: &Backend, value: Tensor) -> Result<Tensor> {
    compute(|| {
        let (flat, count) = (value.flatten_all()?, value.elem_count());
        for start in (0..count).step_by(NUMBERS_AT_ONCE) {
            let numbers: Vec<f32> =
                flat.narrow(0, start, NUMBERS_AT_ONCE.min(count - start))?.to_vec1()?;
            if numbers.iter().fold(0, |bits, number| bits | number.to_bits()) & 0xffff != 0 {
                return Ok(value);
            }
        }
        backend.kernels(Op::Copy).cast(&value.contiguous()?, DType::BF16)
    })
}
