//! Counter-based randomness. A number depends only on its key, never on what was drawn before,
//! so results do not change with threads, micro-batches or a resume.
//!
//! Stored runs depend on these exact functions.

/// A point in a tree of random streams: each `with` picks a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    pub fn new(seed: u64) -> Self {
        Self(0).with(seed)
    }

    /// SplitMix64's output function, over this key and `branch`.
    #[inline]
    pub fn with(self, branch: u64) -> Self {
        let mut z = self.0.wrapping_add(branch.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(z ^ (z >> 31))
    }

    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self, |key, byte| key.with(byte.into()))
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    /// Uniform in [0, 1).
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Two independent standard normal numbers, by the Box-Muller transform.
    pub fn normal_pair(self) -> [f32; 2] {
        let unit = |bits: u64| ((bits & 0xff_ffff) + 1) as f32 / (1 << 24) as f32;
        let radius = (-2.0 * unit(self.0).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * unit(self.0 >> 32)).sin_cos();
        [radius * cos, radius * sin]
    }
}
