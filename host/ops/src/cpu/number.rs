//! The two types that kernels load and store. All arithmetic is in f32.

use bytemuck::Pod;
use candle_core::{CpuStorage, WithDType};
pub(super) use half::bf16;
use ndarray::{ArrayView2, CowArray, Ix2, s};

pub(super) trait Number: WithDType + Pod {
    const IS_ROUNDED: bool = size_of::<Self>() < size_of::<f32>();

    fn wide(self) -> f32;
    fn rounded(number: f32) -> Self;
    fn all_in(storage: &mut CpuStorage) -> Option<&mut [Self]>;
    fn widened(matrix: ArrayView2<'_, Self>) -> CowArray<'_, f32, Ix2>;
}

impl Number for f32 {
    #[inline(always)]
    fn wide(self) -> f32 {
        self
    }

    #[inline(always)]
    fn rounded(number: f32) -> Self {
        number
    }

    fn all_in(storage: &mut CpuStorage) -> Option<&mut [Self]> {
        if let CpuStorage::F32(numbers) = storage { Some(numbers) } else { None }
    }

    fn widened(matrix: ArrayView2<'_, Self>) -> CowArray<'_, f32, Ix2> {
        matrix.into()
    }
}

/// `half`'s own conversions branch, and so are not vectorised.
impl Number for bf16 {
    #[inline(always)]
    fn wide(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn rounded(number: f32) -> Self {
        let bits = number.to_bits();
        let to_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self::from_bits(((if number.is_nan() { f32::NAN.to_bits() } else { to_even }) >> 16) as u16)
    }

    fn all_in(storage: &mut CpuStorage) -> Option<&mut [Self]> {
        if let CpuStorage::BF16(numbers) = storage { Some(numbers) } else { None }
    }

    fn widened(matrix: ArrayView2<'_, Self>) -> CowArray<'_, f32, Ix2> {
        matrix.mapv(Self::wide).into()
    }
}

#[inline(always)]
pub(super) fn convert<To: Number, From: Number>(out: &mut [To], numbers: &[From]) {
    for (out, number) in out.iter_mut().zip(numbers) {
        *out = To::rounded(number.wide());
    }
}

/// Rounds a row to `T`, into the start of its own memory.
#[inline(always)]
pub(super) fn narrow_in_place<T: Number>(row: &mut [f32]) {
    const AT_ONCE: usize = 64;
    if !T::IS_ROUNDED {
        return;
    }
    for start in (0..row.len()).step_by(AT_ONCE) {
        let (mut part, len) = ([T::rounded(0.0); AT_ONCE], AT_ONCE.min(row.len() - start));
        let (whole, out) = (row[start..].first_chunk::<AT_ONCE>(), start..start + len);
        if let Some(whole) = whole {
            convert(&mut part, whole);
            bytemuck::cast_slice_mut(row)[start..start + AT_ONCE].copy_from_slice(&part);
        } else {
            convert(&mut part, &row[start..]);
            bytemuck::cast_slice_mut(row)[out].copy_from_slice(&part[..len]);
        }
    }
}

/// The matrix that `narrow_in_place` has left in these rows.
pub(super) fn narrowed_rows<T: Number>(rows: &[f32], width: usize) -> ArrayView2<'_, T> {
    let dims = (rows.len() / width, width * size_of::<f32>() / size_of::<T>());
    let whole = ArrayView2::from_shape(dims, bytemuck::cast_slice(rows));
    whole.expect("they are whole rows").slice_move(s![.., ..width])
}

/// Runs `$body` with `$name` as the type of the tensor's numbers.
macro_rules! with_number {
    ($name:ident of $tensor:expr => $body:expr) => {
        if $tensor.dtype() == candle_core::DType::BF16 {
            type $name = $crate::cpu::number::bf16;
            $body
        } else {
            type $name = f32;
            $body
        }
    };
}
pub(super) use with_number;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_to_the_nearest_and_keeps_nan() {
        let tails = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
        for bits in (0..=0xffff).flat_map(|head| tails.map(|tail| head << 16 | tail)) {
            let number = f32::from_bits(bits);
            let (own, known) = (bf16::rounded(number), bf16::from_f32(number));
            assert!(
                own.to_bits() == known.to_bits() || (own.is_nan() && known.is_nan()),
                "{bits:x}"
            );
        }
    }
}
