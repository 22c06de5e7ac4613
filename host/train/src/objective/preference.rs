//! Making good answers likelier than bad ones.

use std::ops::Range;

use recipec_data::{Completion, HeldOut, PreferenceBatch, Sample};
use recipec_model::Head;
use recipec_ops::Factors;
use recipec_plan::Result;
use recipec_plan::schema::{self, PreferenceLoss};

use super::rewards::{self, Scored};
use super::{LOSS, Loss, Metrics, Objective, Term, Terms, Totals};
use crate::compute::diagnose;
use crate::reference::Reference;
use crate::scoring::{Likelihood, Scoring};

const CHOSEN: &str = "reward_chosen";
const REJECTED: &str = "reward_rejected";
const ACCURACY: &str = "reward_accuracy";
const NLL: &str = "nll_loss";
const KL: &str = "kl";

pub(crate) struct Preference {
    settings: schema::Preference,
    reference: Reference,
    /// The global batch that is being trained on.
    batch: PreferenceBatch,
    kl: f64,
}

/// Held-out batches, with the model's likelihoods of their completions and of their mismatched ones.
pub(crate) struct HeldOutScores(Vec<(PreferenceBatch, Vec<Likelihood>)>);

impl HeldOutScores {
    pub fn of(scoring: Scoring, part: HeldOut, limit: Option<u64>) -> Result<Result<Self>> {
        let mut all = Vec::new();
        for batch in
            scoring.dataset.held_out_preferences(part, limit, scoring.settings.global_batch)
        {
            match scoring.likelihoods(&batch.all())? {
                Ok(likelihoods) => all.push((batch, likelihoods)),
                Err(shortage) => return Ok(Err(shortage)),
            }
        }
        Ok(Ok(Self(all)))
    }

    pub fn batches(&self) -> impl Iterator<Item = &PreferenceBatch> {
        self.0.iter().map(|(batch, _)| batch)
    }
}

impl Preference {
    pub fn new(settings: schema::Preference, reference: Reference) -> Self {
        Self { settings, reference, batch: PreferenceBatch::default(), kl: 0.0 }
    }

    fn scored(
        &self,
        completions: &[Completion],
        likelihoods: &[Likelihood],
    ) -> candle_core::Result<Vec<Scored>> {
        let scored = |(completion, &own)| {
            let reference = if self.settings.loss.has_reference() {
                self.reference.of(completion)?
            } else {
                0.0
            };
            Ok(Scored { own, reference })
        };
        completions.iter().zip(likelihoods).map(scored).collect()
    }

    /// KTO's estimate of how far the model has moved from the reference.
    fn kl_of(
        &self,
        mismatched: &[Completion],
        likelihoods: &[Likelihood],
    ) -> candle_core::Result<f64> {
        let sum: f64 =
            self.scored(mismatched, likelihoods)?.into_iter().map(Scored::log_ratio).sum();
        Ok(if sum <= 0.0 { 0.0 } else { sum / mismatched.len() as f64 })
    }

    /// The terms of some whole records, and the derivative of their losses by each answer's log-probability.
    fn judge(&self, answers: &[Scored], kl: f64) -> (Terms, Vec<f64>) {
        let (mut terms, mut slopes) = (Terms::new(), Vec::new());
        for record in answers.chunks(1 + usize::from(self.settings.loss.is_paired())) {
            let outcome = match *record {
                [chosen, rejected] => rewards::of_pair(self.settings, [chosen, rejected]),
                _ => rewards::of_answer(self.settings, record[0], kl),
            };
            terms.extend([
                (LOSS, outcome.loss.into()),
                (ACCURACY, f64::from(outcome.is_right).into()),
            ]);
            for (answer, (slope, reward)) in record.iter().zip(outcome.answers) {
                terms
                    .push((if answer.own.is_desirable { CHOSEN } else { REJECTED }, reward.into()));
                slopes.push(slope);
            }
            let Likelihood { all, all_tokens, .. } = record[0].own;
            match self.settings.loss {
                PreferenceLoss::Orpo => {
                    terms.push((NLL, Term::Sum { sum: -all, count: all_tokens }))
                }
                PreferenceLoss::Kto => terms.push((KL, kl.into())),
                _ => {}
            }
        }
        (terms, slopes)
    }

    fn train(&self, head: Head, samples: &[Sample]) -> candle_core::Result<Terms> {
        let verdicts = || samples.iter().flat_map(|sample| &sample.verdict);
        let likelihoods = Likelihood::of(samples, &head.losses()?.to_vec1()?);
        let answers =
            self.scored(&Vec::from_iter(verdicts().map(|it| it.completion)), &likelihoods)?;
        let (terms, slopes) = self.judge(&answers, self.kl);

        let mut weights = Vec::new();
        for (verdict, slope) in verdicts().zip(slopes) {
            let is_learned = verdict.is_desirable && self.settings.loss == PreferenceLoss::Orpo;
            let plain = if is_learned { (self.batch.chosen_labels as f64).recip() } else { 0.0 };
            // The head weighs each token's loss, which is minus its log-probability.
            let of_answer = plain - slope / self.batch.records as f64;
            weights.extend(
                verdict
                    .is_answer
                    .iter()
                    .map(|&is_answer| if is_answer { of_answer } else { plain } as f32),
            );
        }
        head.backward(Factors::EachRow(&weights), 0.0, None).map(|_| terms)
    }

    pub fn metrics_of(&self, scores: &HeldOutScores) -> Result<Metrics> {
        let mut totals = Totals::new(self.terms());
        let mut add = |(batch, likelihoods): &(PreferenceBatch, Vec<Likelihood>)| {
            let (own, mismatched) = likelihoods.split_at(batch.completions.len());
            let kl = self.kl_of(&batch.mismatched, mismatched)?;
            totals.add(&self.judge(&self.scored(&batch.completions, own)?, kl).0)
        };
        scores.0.iter().try_for_each(&mut add).map_err(diagnose)?;
        let mut means = totals.means();
        self.complete(&mut means);
        Ok(means)
    }
}

impl Objective for Preference {
    fn terms(&self) -> &'static [&'static str] {
        &[LOSS, CHOSEN, REJECTED, ACCURACY, NLL, KL]
    }

    fn complete(&self, means: &mut Metrics) {
        if let Some((chosen, rejected)) = means.get(CHOSEN).zip(means.get(REJECTED)) {
            means.insert("reward_margin".to_owned(), chosen - rejected);
        }
        if let Some(&nll) = means.get(NLL) {
            *means.entry(LOSS.to_owned()).or_default() += nll;
        }
    }

    fn begin_batch(&mut self, scoring: Scoring, numbers: Range<u64>) -> Result<Result<()>> {
        self.batch = scoring.dataset.training_preferences(numbers);
        match scoring.likelihoods(&self.batch.mismatched)? {
            Ok(likelihoods) => {
                self.kl = self.kl_of(&self.batch.mismatched, &likelihoods).map_err(diagnose)?
            }
            Err(shortage) => return Ok(Err(shortage)),
        }
        Ok(Ok(()))
    }

    fn loss<'a>(&'a self, samples: &'a [Sample], _: f32) -> Result<Result<Loss<'a>>> {
        Ok(Ok(Box::new(move |head| self.train(head, samples))))
    }

    fn measure(
        &self,
        scoring: Scoring,
        part: HeldOut,
        limit: Option<u64>,
    ) -> Result<Result<Metrics>> {
        match HeldOutScores::of(scoring, part, limit)? {
            Ok(scores) => self.metrics_of(&scores).map(Ok),
            Err(shortage) => Ok(Err(shortage)),
        }
    }
}
