//! cuBLAS.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::matrices::{BF16, COMPUTE_32F, F32, Matrix, Operand, product};
use super::{Out, give, handle};
use crate::error::{Result, Status, require};
use crate::gpu::Call;
use crate::injection::Fault;
use crate::tally;

const VERSION: i32 = 130_000;

pub(super) fn blas_code(status: Status) -> u32 {
    const NOT_INITIALIZED: u32 = 1;
    const INVALID_VALUE: u32 = 7;
    const EXECUTION_FAILED: u32 = 13;
    const NOT_SUPPORTED: u32 = 15;
    match status {
        Status::INVALID_CONTEXT => NOT_INITIALIZED,
        Status::INVALID_VALUE => INVALID_VALUE,
        Status::NOT_SUPPORTED => NOT_SUPPORTED,
        _ => EXECUTION_FAILED,
    }
}

struct Blas {
    gpu: usize,
    stream: AtomicUsize,
}

impl Blas {
    fn call(&self) -> Result<Call> {
        Call::begin().and_then(|call| call.require_own(self.gpu, "handle").map(|()| call))
    }

    fn gemm(
        &self,
        [m, n, k]: [i32; 3],
        [alpha, beta]: [f32; 2],
        [a, mut b, c]: [Operand; 3],
        members: i32,
        compute_kind: u32,
    ) -> Result<()> {
        let mut call = self.call()?;
        let kinds = [a.kind, b.kind, c.kind, compute_kind];
        if !matches!(kinds, [F32, F32, F32, COMPUTE_32F] | [BF16, BF16, BF16 | F32, COMPUTE_32F]) {
            return Err(Status::NOT_SUPPORTED.because(format!("the types are {kinds:?}")));
        }
        b.leading += i32::from(Fault::LeadingDimension.strikes());
        let (a, b) = (Matrix::new('A', a, [m, k])?, Matrix::new('B', b, [k, n])?);
        let c = Matrix::new('C', c, [m, n])?;
        for input in [a, b] {
            let (input, output) = (input.extent(0), c.extent(0));
            let are_apart = input.end <= output.start || output.end <= input.start;
            require(are_apart, || "C overlaps an input".into())?;
        }
        tally::note("launch gemm");
        call.queue(self.stream.load(Relaxed), "gemm", move |memory| {
            for member in 0..members {
                let (left, right) = (a.read(memory, member)?, b.read(memory, member)?);
                let mut result = product(&left, &right, [m as usize, k as usize]);
                result.iter_mut().for_each(|sum| *sum *= alpha);
                if beta != 0.0 {
                    let earlier = c.read(memory, member)?;
                    result.iter_mut().zip(earlier).for_each(|(sum, old)| *sum += beta * old);
                }
                c.write(memory, member, &result)?;
            }
            Ok(())
        })
    }
}

fn operand(address: u64, kind: u32, leading: i32, operation: u32, batch_stride: i64) -> Operand {
    Operand { address, kind, leading, operation, batch_stride }
}

export! {
    blas_code;

    fn cublasGetVersion_v2(_: usize, version: Out<i32>) {
        give(version, VERSION)
    }

    fn cublasCreate_v2(blas: Out<&Blas>) {
        give(blas, handle(Blas { gpu: Call::begin()?.gpu, stream: 0.into() }))
    }

    fn cublasDestroy_v2(blas: &Blas) {
        blas.call()?.wait_for_gpu().map(drop)
    }

    fn cublasSetStream_v2(blas: &Blas, stream: usize) {
        blas.call()?.stream(stream).map(|_| blas.stream.store(stream, Relaxed))
    }

    fn cublasSetMathMode(blas: &Blas, mode: u32) {
        const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;
        blas.call()?;
        require(mode == DISALLOW_REDUCED_PRECISION_REDUCTION, || format!("mode {mode} is unknown"))
    }

    fn cublasGemmEx(
        blas: &Blas, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: &f32,
        a: u64, a_kind: u32, lda: i32,
        b: u64, b_kind: u32, ldb: i32, beta: &f32,
        c: u64, c_kind: u32, ldc: i32,
        compute_kind: u32, _: i32,
    ) {
        let (a, b) = (operand(a, a_kind, lda, op_a, 0), operand(b, b_kind, ldb, op_b, 0));
        let c = operand(c, c_kind, ldc, 0, 0);
        blas.gemm([m, n, k], [*alpha, *beta], [a, b, c], 1, compute_kind)
    }

    fn cublasGemmStridedBatchedEx(
        blas: &Blas, op_a: u32, op_b: u32, m: i32, n: i32, k: i32, alpha: &f32,
        a: u64, a_kind: u32, lda: i32, a_stride: i64,
        b: u64, b_kind: u32, ldb: i32, b_stride: i64, beta: &f32,
        c: u64, c_kind: u32, ldc: i32, c_stride: i64,
        members: i32, compute_kind: u32, _: i32,
    ) {
        let a = operand(a, a_kind, lda, op_a, a_stride);
        let b = operand(b, b_kind, ldb, op_b, b_stride);
        let c = operand(c, c_kind, ldc, 0, c_stride);
        blas.gemm([m, n, k], [*alpha, *beta], [a, b, c], members, compute_kind)
    }
}
