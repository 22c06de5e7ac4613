//! cuBLAS: products of matrices that lie column by column.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Out, give, handle};
use crate::error::{Result, Status, require};
use crate::gpu::Call;
use crate::injection::Fault;
use crate::memory::{Access, Memory};
use crate::ptx::{round_to_bf16, widen_bf16};

const VERSION: i32 = 130_000;
const F32: u32 = 0;
const BF16: u32 = 14;
const COMPUTE_32F: u32 = 68;

fn blas_code(status: Status) -> u32 {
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

/// An operand as the caller describes it.
#[derive(Clone, Copy)]
struct Operand {
    address: u64,
    kind: u32,
    leading: i32,
    operation: u32,
    /// In numbers, from one matrix of a batch to the next.
    batch_stride: i64,
}

#[derive(Clone, Copy)]
struct Matrix {
    operand: Operand,
    /// As it is stored.
    rows: usize,
    columns: usize,
}

impl Matrix {
    /// `rows` and `columns` count after any transposition.
    fn new(name: char, operand: Operand, [rows, columns]: [i32; 2]) -> Result<Self> {
        let Operand { address, leading, operation, .. } = operand;
        require(operation <= 1, || format!("{name} has operation {operation}"))?;
        require(rows > 0 && columns > 0, || format!("{name} is {rows} by {columns}"))?;
        let (rows, columns) = if operation == 1 { (columns, rows) } else { (rows, columns) };
        require(leading >= rows, || {
            format!("the leading dimension of {name} is {leading}, and it has {rows} rows")
        })?;
        let matrix = Self { operand, rows: rows as usize, columns: columns as usize };
        let is_aligned = address.is_multiple_of(matrix.element_bytes() as u64);
        require(is_aligned, || format!("{name} is not aligned")).map(|()| matrix)
    }

    fn element_bytes(&self) -> usize {
        if self.operand.kind == BF16 { 2 } else { 4 }
    }

    fn extent(&self, member: i32) -> std::ops::Range<u64> {
        let Operand { address, leading, batch_stride, .. } = self.operand;
        let size = self.element_bytes();
        let start = address.wrapping_add_signed(i64::from(member) * batch_stride * size as i64);
        start..start + (((self.columns - 1) * leading as usize + self.rows) * size) as u64
    }

    fn columns_in<'a>(
        &self,
        memory: &'a mut Memory,
        member: i32,
        access: Access,
    ) -> Result<impl Iterator<Item = &'a mut [u8]> + use<'a>> {
        let (extent, size, rows) = (self.extent(member), self.element_bytes(), self.rows);
        let bytes = memory.bytes(extent.start, (extent.end - extent.start) as usize, access)?;
        let columns = bytes.chunks_mut(self.operand.leading as usize * size);
        Ok(columns.map(move |column| &mut column[..rows * size]))
    }

    /// Column by column, after any transposition.
    fn read(&self, memory: &mut Memory, member: i32) -> Result<Vec<f32>> {
        let mut stored = Vec::with_capacity(self.rows * self.columns);
        for column in self.columns_in(memory, member, Access::Read)? {
            let widened = |bytes: &[u8; 2]| widen_bf16(u16::from_le_bytes(*bytes));
            match self.operand.kind {
                BF16 => stored.extend(column.as_chunks().0.iter().map(widened)),
                _ => stored.extend(column.as_chunks().0.iter().copied().map(f32::from_le_bytes)),
            }
        }
        if self.operand.operation == 0 {
            return Ok(stored);
        }
        let row = |row| stored[row..].iter().step_by(self.rows).copied();
        Ok((0..self.rows).flat_map(row).collect())
    }

    fn write(&self, memory: &mut Memory, member: i32, numbers: &[f32]) -> Result<()> {
        let columns = self.columns_in(memory, member, Access::Write)?;
        for (column, numbers) in columns.zip(numbers.chunks(self.rows)) {
            for (bytes, &number) in column.chunks_mut(self.element_bytes()).zip(numbers) {
                match self.operand.kind {
                    BF16 => bytes.copy_from_slice(&round_to_bf16(number).to_le_bytes()),
                    _ => bytes.copy_from_slice(&number.to_le_bytes()),
                }
            }
        }
        Ok(())
    }
}

/// Long sums are made of short ones, as in any real product. One running sum would lose more.
fn product(left: &[f32], right: &[f32], [rows, inner]: [usize; 2]) -> Vec<f32> {
    const TERMS: usize = 256;
    let (mut result, mut part) = (vec![0.0; right.len() / inner * rows], vec![0.0; rows]);
    for (sums, factors) in result.chunks_mut(rows).zip(right.chunks(inner)) {
        for (left, factors) in left.chunks(TERMS * rows).zip(factors.chunks(TERMS)) {
            part.fill(0.0);
            for (column, factor) in left.chunks(rows).zip(factors) {
                part.iter_mut().zip(column).for_each(|(sum, x)| *sum = x.mul_add(*factor, *sum));
            }
            sums.iter_mut().zip(&part).for_each(|(sum, part)| *sum += part);
        }
    }
    result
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
