//! Matrices that lie column by column, and their products.

use crate::error::{Result, require};
use crate::memory::{Access, Memory};
use crate::ptx::{round_to_bf16, widen_bf16};

pub(super) const F32: u32 = 0;
pub(super) const BF16: u32 = 14;
pub(super) const COMPUTE_32F: u32 = 68;

/// An operand as the caller describes it.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub address: u64,
    pub kind: u32,
    pub leading: i32,
    pub operation: u32,
    /// In numbers, from one matrix of a batch to the next.
    pub batch_stride: i64,
}

#[derive(Clone, Copy)]
pub(super) struct Matrix {
    operand: Operand,
    /// As it is stored.
    rows: usize,
    columns: usize,
}

impl Matrix {
    /// `rows` and `columns` count after any transposition.
    pub fn new(name: char, operand: Operand, [rows, columns]: [i32; 2]) -> Result<Self> {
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

    pub fn extent(&self, member: i32) -> std::ops::Range<u64> {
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
    pub fn read(&self, memory: &mut Memory, member: i32) -> Result<Vec<f32>> {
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

    pub fn write(&self, memory: &mut Memory, member: i32, numbers: &[f32]) -> Result<()> {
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
pub(super) fn product(left: &[f32], right: &[f32], [rows, inner]: [usize; 2]) -> Vec<f32> {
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
