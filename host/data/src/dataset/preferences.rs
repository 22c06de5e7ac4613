//! The answers that preference training scores, named without loading them.

use std::ops::Range;

use recipec_plan::{Code, Problem, Result};

use super::{Dataset, HeldOut, Samples};
use crate::records::{Preferences, RecordSet};
use crate::{Completion, Sample};

/// A global batch, or as many held-out records.
#[derive(Default)]
pub struct PreferenceBatch {
    pub records: u64,
    /// A pair's two lie side by side, with the chosen first.
    pub completions: Vec<Completion>,
    /// Without pairs: each prompt with the answer of the record before it.
    pub mismatched: Vec<Completion>,
    /// In training, those of each record's first sample.
    pub chosen_labels: u64,
}

impl PreferenceBatch {
    /// Its completions, and then the mismatched ones.
    pub fn all(&self) -> Vec<Completion> {
        [&self.completions[..], &self.mismatched].concat()
    }
}

fn completions_of(
    records: &dyn Preferences,
    part: usize,
    place: u64,
) -> impl Iterator<Item = Completion> + use<> {
    let sides = [false, true].into_iter().take(1 + usize::from(records.is_paired()));
    sides.map(move |is_rejected| Completion { part, prompt: place, answer: place, is_rejected })
}

impl Dataset {
    fn preferences(&self) -> Option<&dyn Preferences> {
        match &self.samples {
            Samples::Records(all, _) => all.preferences(),
            Samples::Windows(_) => None,
        }
    }

    /// One, or the two of a pair.
    pub(crate) fn samples_of(
        &self,
        all: &dyn RecordSet,
        part: usize,
        place: u64,
    ) -> Vec<Result<Sample>> {
        match all.preferences() {
            Some(records) => {
                completions_of(records, part, place).map(|it| self.completion(it)).collect()
            }
            None => vec![all.sample(&self.codec, part, place)],
        }
    }

    pub fn completion(&self, completion: Completion) -> Result<Sample> {
        let records = self
            .preferences()
            .ok_or_else(|| Problem::error(Code::Internal, "the data has no preferences"))?;
        records.completion(&self.codec, completion)
    }

    fn preference_batch(&self, part: usize, places: &[u64]) -> PreferenceBatch {
        let Some(records) = self.preferences() else { return PreferenceBatch::default() };
        let before = places.last().into_iter().chain(places);
        let mismatched = places.iter().zip(before).filter(|_| !records.is_paired());
        PreferenceBatch {
            records: places.len() as u64,
            completions: places
                .iter()
                .flat_map(|&place| completions_of(records, part, place))
                .collect(),
            mismatched: mismatched
                .map(|(&prompt, &answer)| Completion { part, prompt, answer, is_rejected: false })
                .collect(),
            chosen_labels: places
                .iter()
                .filter(|_| part == 0)
                .map(|&place| records.chosen_labels(place))
                .sum(),
        }
    }

    /// Of these samples of the training stream.
    pub fn training_preferences(&self, numbers: Range<u64>) -> PreferenceBatch {
        let Samples::Records(all, order) = &self.samples else { return PreferenceBatch::default() };
        let places = order.records_of(&**all, numbers).into_iter().map(|(_, place)| place);
        self.preference_batch(0, &Vec::from_iter(places))
    }

    /// The records that a measurement of at most `limit` takes, in batches of `size`.
    pub fn held_out_preferences(
        &self,
        part: HeldOut,
        limit: Option<u64>,
        size: usize,
    ) -> Vec<PreferenceBatch> {
        let places = Vec::from_iter(self.spread(part, limit, 0..u64::MAX));
        places.chunks(size).map(|places| self.preference_batch(part as usize, places)).collect()
    }
}
