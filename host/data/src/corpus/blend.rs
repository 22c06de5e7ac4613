//! Draws from several corpora in proportion to their weights, as Megatron does.

/// The draws repeat after this many, so that any one can be looked up.
const PERIOD: usize = 1 << 18;

pub(crate) struct Blend {
    /// For each draw, its corpus and how often that was drawn before.
    draws: Vec<(u32, u32)>,
    per_period: Vec<u32>,
}

impl Blend {
    /// Each draw takes the corpus that is furthest behind its share.
    pub fn new(weights: &[f64]) -> Self {
        let total = weights.iter().sum::<f64>();
        let mut drawn = vec![0_u32; weights.len()];
        let draw = |number: usize| {
            let lag = |corpus: usize| {
                weights[corpus] / total * number.max(1) as f64 - f64::from(drawn[corpus])
            };
            let corpus =
                (0..weights.len()).rev().max_by(|&a, &b| lag(a).total_cmp(&lag(b))).unwrap_or(0);
            drawn[corpus] += 1;
            (corpus as u32, drawn[corpus] - 1)
        };
        let draws = (0..if weights.len() > 1 { PERIOD } else { 1 }).map(draw).collect();
        Self { draws, per_period: drawn }
    }

    /// The corpus of a sample, and the sample's number within it.
    pub fn at(&self, number: u64) -> (usize, u64) {
        let period = self.draws.len() as u64;
        let (corpus, before) = self.draws[(number % period) as usize];
        (
            corpus as usize,
            number / period * u64::from(self.per_period[corpus as usize]) + u64::from(before),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_corpus_is_drawn_in_order_and_in_its_share() {
        let (blend, mut next) = (Blend::new(&[30.0, 65.0, 5.0]), [0; 3]);
        for number in 0..3 * PERIOD as u64 {
            let (corpus, within) = blend.at(number);
            assert_eq!(within, next[corpus]);
            next[corpus] += 1;
            assert!((next[0] as f64 - 0.3 * number as f64).abs() < 4.0, "{next:?}");
        }
    }
}
