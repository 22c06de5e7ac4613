//! Beam search, as transformers does it with `early_stopping` and a length penalty of 1.

use rayon::prelude::*;
use recipec_data::Sample;
use recipec_plan::Result;

use super::Generator;
use crate::compute::infer;

#[derive(Default)]
struct Beam {
    ids: Vec<u32>,
    log_probability: f64,
}

/// For one prompt. It is over when no beam is left.
struct Search {
    beams: Vec<Beam>,
    finished: Vec<(f64, Vec<u32>)>,
    max_tokens: usize,
}

impl Search {
    /// Takes the logits after each beam, and returns which beam each new one goes on from.
    fn advance(&mut self, logits: &[Vec<f32>], width: usize, end_ids: &[u32]) -> Vec<usize> {
        let likelier = |a: &(f64, usize, u32), b: &(f64, usize, u32)| {
            b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2)))
        };
        let mut candidates = Vec::new();
        for (number, (beam, logits)) in self.beams.iter().zip(logits).enumerate() {
            let most = logits.iter().copied().fold(f32::MIN, f32::max);
            let shift = f64::from(most)
                + logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>().ln();
            candidates.extend(
                (0..).zip(logits).map(|(id, &logit)| {
                    (beam.log_probability + f64::from(logit) - shift, number, id)
                }),
            );
        }
        // Enough that `width` of them go on, even if every beam also ends.
        let kept = (width * (1 + end_ids.len().max(1))).min(candidates.len());
        candidates.select_nth_unstable_by(kept - 1, likelier);
        candidates.truncate(kept);
        candidates.sort_unstable_by(likelier);

        let (earlier, mut parents) = (std::mem::take(&mut self.beams), Vec::new());
        for (rank, (log_probability, number, id)) in candidates.into_iter().enumerate() {
            let ids = [&earlier[number].ids[..], &[id]].concat();
            if end_ids.contains(&id) || ids.len() >= self.max_tokens {
                let score = log_probability / ids.len() as f64;
                self.finished.extend((rank < width).then_some((score, ids)));
            } else if parents.len() < width {
                self.beams.push(Beam { ids, log_probability });
                parents.push(number);
            }
        }
        if self.finished.len() >= width {
            self.beams.clear();
            parents.clear();
        }
        parents
    }

    fn best(self) -> Vec<u32> {
        let best = self.finished.into_iter().rev().max_by(|a, b| a.0.total_cmp(&b.0));
        best.map(|(_, ids)| ids).unwrap_or_default()
    }
}

impl Generator<'_> {
    /// For each prompt and its most tokens: the continuation with the highest log-probability for
    /// each token, with its end token.
    pub fn search(&self, prompts: Vec<(Sample, usize)>, width: usize) -> Result<Vec<Vec<u32>>> {
        let start =
            |max_tokens| Search { beams: vec![Beam::default()], finished: Vec::new(), max_tokens };
        let (prompts, mut searches): (Vec<_>, Vec<_>) =
            prompts.into_iter().map(|(prompt, max_tokens)| (prompt, start(max_tokens))).unzip();
        let (mut cache, mut logits) = self.read_prompts(prompts)?;
        loop {
            let mut end = 0;
            let live = searches.iter_mut().filter(|search| !search.beams.is_empty());
            let live = Vec::from_iter(live.map(|search| {
                end += search.beams.len();
                (end - search.beams.len()..end, search)
            }));
            let end_ids = &self.end_ids;
            let parents: Vec<usize> = (live.into_par_iter())
                .flat_map_iter(|(rows, search)| {
                    let own = search.advance(&logits[rows.clone()], width, end_ids);
                    own.into_iter().map(move |parent| rows.start + parent)
                })
                .collect();
            if parents.is_empty() {
                return Ok(searches.into_iter().map(Search::best).collect());
            }
            let backend = self.model.backend;
            infer(|| cache.select(backend, &parents))?;
            let beams = searches.iter().flat_map(|search| &search.beams);
            let pieces =
                beams.map(|beam| Sample::of_tokens(beam.ids[beam.ids.len() - 1..].to_vec()));
            logits =
                self.logits(&Vec::from_iter(0..parents.len()), pieces.collect(), &mut cache)?;
        }
    }
}
