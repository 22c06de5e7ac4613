//! What a model makes of samples, without dropout or gradients. The ranks share the work.
//!
//! An inner error is that some rank lacked its samples or ran out of memory. All ranks get it.

use std::ops::Range;

use rayon::prelude::*;
use recipec_data::{Completion, Dataset, HeldOut, Sample};
use recipec_plan::schema::Train;
use recipec_plan::{Problems, Result};

use crate::ranks::{Deal, Team, micro_batch_of};

/// Their likelihoods fit in one message between ranks.
const COMPLETIONS_AT_ONCE: usize = 1 << 14;

pub(crate) trait Scorer {
    fn team(&self) -> &Team;

    /// The cross-entropy of each supervised token. The inner error is this rank's alone.
    fn token_losses(&self, samples: &[Sample]) -> Result<Result<Vec<f32>>>;
}

/// A rank that has failed still takes part in each pass, without samples.
pub(crate) fn usable(samples: Result<Vec<Sample>>, failures: &mut Problems) -> Vec<Sample> {
    if failures.has_errors() { Vec::new() } else { failures.recover(samples).unwrap_or_default() }
}

/// Log-probabilities of one judged sample, each with the number of its tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Likelihood {
    pub answer: f64,
    pub answer_tokens: f64,
    /// With the prompt's, where those are supervised too.
    pub all: f64,
    pub all_tokens: f64,
    pub is_desirable: bool,
}

impl Likelihood {
    /// Of each judged sample, from the losses of all their tokens.
    pub fn of(samples: &[Sample], losses: &[f32]) -> Vec<Self> {
        let mut losses = losses.iter().map(|&loss| f64::from(loss));
        let of_sample = |verdict: &recipec_data::Verdict| {
            let mut own = Self::from_bits([0, 0, 0, 0, verdict.is_desirable.into()]);
            for (&is_answer, loss) in verdict.is_answer.iter().zip(&mut losses) {
                own.all -= loss;
                own.all_tokens += 1.0;
                if is_answer {
                    own.answer -= loss;
                    own.answer_tokens += 1.0;
                }
            }
            own
        };
        samples.iter().flat_map(|sample| &sample.verdict).map(of_sample).collect()
    }

    /// JSON has no way to write a number that is not finite.
    fn to_bits(self) -> [u64; 5] {
        let [a, b, c, d] =
            [self.answer, self.answer_tokens, self.all, self.all_tokens].map(f64::to_bits);
        [a, b, c, d, self.is_desirable.into()]
    }

    fn from_bits([a, b, c, d, is_desirable]: [u64; 5]) -> Self {
        let [answer, answer_tokens, all, all_tokens] = [a, b, c, d].map(f64::from_bits);
        Self { answer, answer_tokens, all, all_tokens, is_desirable: is_desirable != 0 }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Scoring<'a> {
    pub scorer: &'a dyn Scorer,
    pub dataset: &'a Dataset,
    pub settings: &'a Train,
}

impl Scoring<'_> {
    /// Goes through this rank's share of so many samples, which `load` gives by their numbers.
    fn for_each_batch(
        self,
        count: u64,
        load: impl Fn(Range<u64>) -> Result<Vec<Sample>>,
        mut take: impl FnMut(&[Sample], &[f32]),
    ) -> Result<Result<()>> {
        let team = self.scorer.team();
        let deal = Deal::new(count, micro_batch_of(self.settings, team.seat()[1]), team.seat());
        let mut shortage = Problems::default();
        for share in deal.micro_batches(0) {
            let samples = usable(load(share), &mut shortage);
            if let Some(losses) = shortage.recover(self.scorer.token_losses(&samples)?) {
                take(&samples, &losses);
            }
        }
        team.agree(shortage)
    }

    /// `None` if there is nothing to measure.
    pub fn mean_loss(self, part: HeldOut, limit: Option<u64>) -> Result<Result<Option<f64>>> {
        let (mut sum, mut tokens) = (0.0, 0.0);
        let load = |share| self.dataset.held_out_share(part, limit, share).collect();
        let agreed =
            self.for_each_batch(self.dataset.measured_samples(part, limit), load, |_, losses| {
                sum += losses.iter().copied().map(f64::from).sum::<f64>();
                tokens += losses.len() as f64;
            })?;
        let totals = self.scorer.team().sum(&[sum, tokens])?;
        Ok(agreed.map(|()| (totals[1] > 0.0).then(|| totals[0] / totals[1])))
    }

    /// Every rank gets them all.
    pub fn likelihoods(self, completions: &[Completion]) -> Result<Result<Vec<Likelihood>>> {
        let mut all = Vec::new();
        for round in completions.chunks(COMPLETIONS_AT_ONCE) {
            // The two sides of a pair stay together, as in training, and share their prompt.
            let is_pair = |a: &Completion, b: &Completion| {
                b.is_rejected && *a == Completion { is_rejected: false, ..*b }
            };
            let (dataset, records) = (self.dataset, Vec::from_iter(round.chunk_by(is_pair)));
            let load = |share: Range<u64>| {
                let own = records[share.start as usize..share.end as usize].concat();
                own.into_par_iter().map(|it| dataset.completion(it)).collect()
            };
            let mut own = Vec::new();
            let take = |samples: &[Sample], losses: &[f32]| {
                own.extend(Likelihood::of(samples, losses).into_iter().map(Likelihood::to_bits))
            };
            if let Err(shortage) = self.for_each_batch(records.len() as u64, load, take)? {
                return Ok(Err(shortage));
            }
            all.extend(
                self.scorer.team().exchange(own)?.into_iter().flatten().map(Likelihood::from_bits),
            );
        }
        Ok(Ok(all))
    }
}
