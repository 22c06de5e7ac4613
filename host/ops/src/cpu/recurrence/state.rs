//! One head's state. Its columns do not depend on each other, so a few at a time go through a whole
//! chunk of tokens, and stay in the first cache.

use ndarray::{ArrayView2, s};

pub(super) const LANES: usize = 16;
pub(super) type Lanes = [f32; LANES];

/// A row for each number of a key, and a column for each of a value.
#[derive(Clone)]
pub(super) struct State {
    lanes: Vec<Lanes>,
    /// Odd, so that a column's lanes spread over the cache's sets.
    stride: usize,
    value_dim: usize,
}

impl State {
    pub fn zero(key_dim: usize, value_dim: usize) -> Self {
        let stride = value_dim.div_ceil(LANES) | 1;
        Self { lanes: vec![[0.0; LANES]; key_dim * stride], stride, value_dim }
    }

    pub fn matrix(&self) -> ArrayView2<'_, f32> {
        let dims = (self.lanes.len() / self.stride, self.stride * LANES);
        let whole =
            ArrayView2::from_shape(dims, self.lanes.as_flattened()).expect("it was made so");
        whole.slice_move(s![.., ..self.value_dim])
    }

    pub fn set_transposed(&mut self, columns: &[f32]) {
        let key_dim = self.lanes.len() / self.stride;
        for (column, numbers) in columns.chunks(key_dim).enumerate() {
            for (row, &number) in numbers.iter().enumerate() {
                self.lanes[row * self.stride + column / LANES][column % LANES] = number;
            }
        }
    }

    /// For the columns from `start` on: decays them, adds each of `writes` as an outer product, and
    /// returns what each of `reads` then gets.
    #[inline(always)]
    pub fn step<const WRITES: usize, const READS: usize>(
        &mut self,
        start: usize,
        decay: f32,
        writes: [(&[f32], Lanes); WRITES],
        reads: [&[f32]; READS],
    ) -> [Lanes; READS] {
        let mut results = [[0.0; LANES]; READS];
        for (row, stored) in self.lanes[start / LANES..].iter_mut().step_by(self.stride).enumerate()
        {
            let mut own = scaled(*stored, decay);
            for (key, value) in &writes {
                add_scaled(&mut own, value, key[row]);
            }
            *stored = own;
            for (result, key) in results.iter_mut().zip(reads) {
                add_scaled(result, &own, key[row]);
            }
        }
        results
    }
}

#[inline(always)]
pub(super) fn scaled(mut lanes: Lanes, factor: f32) -> Lanes {
    for lane in &mut lanes {
        *lane *= factor;
    }
    lanes
}

#[inline(always)]
pub(super) fn add_scaled(sums: &mut Lanes, lanes: &Lanes, factor: f32) {
    for (sum, lane) in sums.iter_mut().zip(lanes) {
        *sum += lane * factor;
    }
}

/// The numbers of a row from `start` on, and zeros past its end.
#[inline(always)]
pub(super) fn load(row: &[f32], start: usize) -> Lanes {
    row[start..].first_chunk().copied().unwrap_or_else(|| {
        std::array::from_fn(|lane| row.get(start + lane).copied().unwrap_or(0.0))
    })
}

#[inline(always)]
pub(super) fn store(row: &mut [f32], start: usize, lanes: Lanes) {
    row[start..].iter_mut().zip(lanes).for_each(|(number, lane)| *number = lane);
}
