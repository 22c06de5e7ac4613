//! The angles of rotary positions.

use std::sync::{Arc, OnceLock};

/// Each angle is a row's position times a pair's frequency, rounded to f32 as transformers
/// rounds it. Clones share everything.
#[derive(Clone, Debug)]
pub struct Rotation {
    pub(crate) positions: Arc<[u32]>,
    pub(crate) frequencies: Arc<[f32]>,
    tables: Arc<OnceLock<[Vec<f32>; 2]>>,
}

impl Rotation {
    pub fn new(positions: &[u32], frequencies: &[f32]) -> Self {
        Self {
            positions: positions.into(),
            frequencies: frequencies.into(),
            tables: Arc::default(),
        }
    }

    /// The cosines and the sines, each `[rows, head_dim / 2]`.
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
