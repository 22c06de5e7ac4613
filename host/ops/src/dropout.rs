//! Dropout masks as a function of the row's key, the site and the column. They are never stored.
//! `gpu/kernels/random.cuh` computes the same ones.

use std::sync::Arc;

use recipec_plan::random::Key;

#[derive(Clone, Debug)]
pub struct Dropout {
    /// For each row, a key made from its seed, step, sample and position.
    pub(crate) rows: Arc<[Key]>,
    pub(crate) site: Key,
    pub(crate) threshold: u32,
    pub(crate) scale: f32,
}

impl Dropout {
    /// `site` names the place in the model. A probability of zero gives no dropout.
    pub fn new(probability: f64, rows: &Arc<[Key]>, site: Key) -> Option<Self> {
        (probability > 0.0).then(|| Self {
            rows: rows.clone(),
            site,
            threshold: (probability * 2_f64.powi(32)) as u32,
            scale: (1.0 / (1.0 - probability)) as f32,
        })
    }

    /// Outside attention, `head` is 0.
    pub(crate) fn mask(&self, row: usize, head: usize) -> RowMask {
        let bits = self.rows[row].with(self.site.bits()).with(head as u64).bits();
        let key = [bits as u32, (bits >> 32) as u32];
        RowMask { key, threshold: self.threshold, scale: self.scale }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct RowMask {
    key: [u32; 2],
    threshold: u32,
    scale: f32,
}

impl RowMask {
    /// Zero, or the scale of what is kept. The hash has 32 bits so that it vectorises.
    #[inline(always)]
    pub fn factor(self, column: usize) -> f32 {
        let mut hash = (column as u32).wrapping_add(self.key[0]);
        hash = (hash ^ (hash >> 16)).wrapping_mul(0x7feb_352d);
        hash = (hash ^ (hash >> 15) ^ self.key[1]).wrapping_mul(0x846c_a68b);
        if hash ^ (hash >> 16) < self.threshold { 0.0 } else { self.scale }
    }

    #[inline(always)]
    pub fn apply(self, numbers: &mut [f32], first_column: usize) {
        for (index, number) in numbers.iter_mut().enumerate() {
            *number *= self.factor(first_column + index);
        }
    }
}
