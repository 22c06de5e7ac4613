//! Beam search, as transformers does it with `early_stopping` and a length penalty of 1.

use recipec_data::Sample;
use recipec_model::KvCache;
use recipec_plan::Result;

use super::Generator;

struct Beam {
    ids: Vec<u32>,
    log_probability: f64,
    cache: KvCache,
}

impl Generator<'_> {
    /// The continuation with the highest log-probability for each token, with its end token.
    pub fn search(&self, prompt: &Sample, max_tokens: usize, width: usize) -> Result<Vec<u32>> {
        let mut beams =
            vec![Beam { ids: Vec::new(), log_probability: 0.0, cache: KvCache::default() }];
        let mut finished: Vec<(f64, Vec<u32>)> = Vec::new();
        let likelier = |a: &(f64, usize, u32), b: &(f64, usize, u32)| {
            b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2)))
        };
        for length in 1..=max_tokens {
            let mut candidates = Vec::new();
            for (number, beam) in beams.iter_mut().enumerate() {
                let last = beam.ids.last().map(|&id| Sample::of_tokens(vec![id]));
                let logits = self.logits(last.as_ref().unwrap_or(prompt), &mut beam.cache)?;
                let most = logits.iter().copied().fold(f32::MIN, f32::max);
                let shift = f64::from(most)
                    + logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln();
                candidates.extend((0..).zip(logits).map(|(id, logit)| {
                    (beam.log_probability + f64::from(logit) - shift, number, id)
                }));
            }
            // Enough that `width` of them go on, even if every beam also ends.
            let kept = (width * (1 + self.end_ids.len().max(1))).min(candidates.len());
            candidates.select_nth_unstable_by(kept - 1, likelier);
            candidates.truncate(kept);
            candidates.sort_unstable_by(likelier);

            let mut next = Vec::new();
            for (rank, (log_probability, number, id)) in candidates.into_iter().enumerate() {
                let ids = [&beams[number].ids[..], &[id]].concat();
                if self.end_ids.contains(&id) || length == max_tokens {
                    finished
                        .extend((rank < width).then_some((log_probability / length as f64, ids)));
                } else if next.len() < width {
                    let cache = beams[number].cache.fork().map_err(crate::compute::diagnose)?;
                    next.push(Beam { ids, log_probability, cache });
                }
            }
            beams = next;
            if finished.len() >= width || beams.is_empty() {
                break;
            }
        }
        Ok(finished
            .into_iter()
            .rev()
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, ids)| ids)
            .unwrap_or_default())
    }
}
