//! The angles of rotary positions.

use candle_core::{Device, Result, Tensor};

/// For each row, the cosine and sine of each pair's angle: `[rows, head_dim / 2]`.
#[derive(Clone, Debug)]
pub struct Rotation {
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
}

impl Rotation {
    /// The angle is rounded to f32 first, as transformers rounds it.
    pub fn new(positions: &[u32], frequencies: &[f32], device: &Device) -> Result<Self> {
        let angles =
            |&position: &u32| frequencies.iter().map(move |frequency| position as f32 * frequency);
        let (sin, cos): (Vec<_>, Vec<_>) =
            positions.iter().flat_map(angles).map(f32::sin_cos).unzip();
        let table = |values| Tensor::from_vec(values, (positions.len(), frequencies.len()), device);
        Ok(Self { cos: table(cos)?, sin: table(sin)? })
    }
}
