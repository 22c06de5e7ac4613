//! Choosing the next token from its logits.

use recipec_plan::random::Key;

/// Applied in the order of transformers: temperature, top-k, top-p.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// Zero always takes the likeliest token.
    pub temperature: f64,
    pub top_k: Option<usize>,
    /// Keeps the fewest tokens whose probabilities reach this sum.
    pub top_p: Option<f64>,
    pub seed: u64,
}

impl Sampling {
    /// For the text that comes so many after this one.
    pub fn later(self, texts: usize) -> Self {
        Self { seed: self.seed.wrapping_add(texts as u64), ..self }
    }

    /// The token for draw number `draw`.
    pub(crate) fn choose(&self, logits: &[f32], draw: u64) -> u32 {
        if self.temperature == 0.0 {
            let most = logits.iter().copied().fold(f32::MIN, f32::max);
            return logits.iter().position(|&logit| logit == most).unwrap_or_default() as u32;
        }
        let mut ranked: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if let Some(kept) = self.top_k.filter(|&kept| kept < ranked.len()) {
            ranked.select_nth_unstable_by(kept, likelier);
            ranked.truncate(kept);
        }
        ranked.sort_unstable_by(likelier);

        let mut total = 0.0;
        let add = |&(_, logit): &(u32, f32)| {
            total += (f64::from(logit - ranked[0].1) / self.temperature).exp();
            total
        };
        let sums: Vec<f64> = ranked.iter().map(add).collect();
        let wanted = self.top_p.unwrap_or(1.0) * total;
        let last = sums.partition_point(|&sum| sum < wanted).min(sums.len() - 1);
        let target = Key::new(self.seed).named("sampling").with(draw).uniform() * sums[last];
        ranked[sums.partition_point(|&sum| sum <= target).min(last)].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_shares(
        temperature: f64,
        top_k: Option<usize>,
        top_p: Option<f64>,
        weights: [f64; 4],
    ) {
        let logits = [0.1_f32, 0.4, 0.2, 0.3].map(f32::ln);
        let sampling = Sampling { temperature, top_k, top_p, seed: 7 };
        let mut shares = [0.0; 4];
        (0..20_000)
            .for_each(|draw| shares[sampling.choose(&logits, draw) as usize] += 1.0 / 20_000.0);
        for (share, weight) in shares.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f64>();
            assert!((share - expected).abs() <= 0.06 * expected, "{sampling:?} gave {shares:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        assert_shares(1.0, None, None, [1.0, 4.0, 2.0, 3.0]);
        assert_shares(0.0, None, None, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(0.5, Some(3), None, [0.0, 16.0, 4.0, 9.0]);
        assert_shares(1.0, None, Some(0.6), [0.0, 4.0, 0.0, 3.0]);
        assert_shares(1.0, Some(2), Some(0.5), [0.0, 1.0, 0.0, 0.0]);
    }
}
