//! A seeded shuffle that needs no memory: any place of it can be computed on its own.

use recipec_plan::random::Key;

const ROUNDS: u64 = 8;

/// A Feistel network over the next power of four, walked until it lands below `len`.
#[derive(Clone, Copy)]
pub(crate) struct Permutation {
    len: u64,
    half_bits: u32,
    key: Key,
}

impl Permutation {
    pub fn new(len: u64, key: Key) -> Self {
        let bits = u64::BITS - len.saturating_sub(1).leading_zeros();
        Self { len, half_bits: bits.div_ceil(2).max(2), key }
    }

    pub fn at(&self, place: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let mut value = place;
        loop {
            let mut left = value >> self.half_bits;
            let mut right = value & mask;
            for round in 0..ROUNDS {
                (left, right) =
                    (right, left ^ (self.key.with(right * ROUNDS + round).bits() & mask));
            }
            value = left << self.half_bits | right;
            if value < self.len {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visits_every_place_once() {
        for len in (1..70).chain([255, 256, 257, 1000]) {
            let permutation = Permutation::new(len, Key::new(len));
            let mut places: Vec<_> = (0..len).map(|place| permutation.at(place)).collect();
            assert!(len < 10 || !places.is_sorted());
            places.sort_unstable();
            assert!(places.into_iter().eq(0..len));
        }
    }
}
