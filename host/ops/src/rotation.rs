//! The angles of rotary positions.

use std::sync::{Arc, OnceLock};

/// Each angle is a row's position times a pair's frequency, rounded to f32 as transformers
/// rounds it. Clones share everything.
#[derive(Clone, Debug)]
pub struct Rotation {
    pub(crate) positions: Arc<[u32]>,
    pub(crate) frequencies: Arc<[f32]>,
    /// The numbers past the pairs stay as they are.
    pub(crate) head_dim: usize,
    /// Whether neighbours are paired, instead of the two halves of what turns.
    pub(crate) is_interleaved: bool,
    tables: Arc<OnceLock<[Vec<f32>; 2]>>,
}

impl Rotation {
    pub fn new(
        positions: &[u32],
        frequencies: &[f32],
        head_dim: usize,
        is_interleaved: bool,
    ) -> Self {
        Self {
            positions: positions.into(),
            frequencies: frequencies.into(),
            head_dim,
            is_interleaved,
            tables: Arc::default(),
        }
    }

    /// The cosines and the sines, each `[rows, pairs]`.
    pub(crate) fn tables(&self) -> &[Vec<f32>; 2] {
        self.tables.get_or_init(|| {
            let angles = |&position: &u32| {
                self.frequencies.iter().map(move |frequency| position as f32 * frequency)
            };
            let (sin, cos) = self.positions.iter().flat_map(angles).map(f32::sin_cos).unzip();
            [cos, sin]
        })
    }
}
