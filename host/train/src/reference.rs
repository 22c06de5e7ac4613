//! The starting model's log-probability of each answer. They are computed before the first step,
//! so that no second model is ever held.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use recipec_data::{Completion, PreferenceBatch};
use recipec_plan::{Code, Problem, Result};
use recipec_store::{digest, files};
use serde::{Deserialize, Serialize};

use crate::ranks::Team;
use crate::scoring::Scoring;

const MOST_BYTES: u64 = 4 << 30;
/// So many fit in one message between ranks.
const ENTRIES_AT_ONCE: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Reference(BTreeMap<Completion, f64>);

/// A completion's fields, and its log-probability.
type Entry = (usize, u64, u64, bool, f64);

#[derive(Serialize, Deserialize)]
struct Stored {
    /// Of the entries, together with all that they follow from.
    digest: String,
    entries: Vec<Entry>,
}

fn digest_of(entries: &[Entry], origin: &str) -> String {
    digest::of_bytes((serde_json::json!(entries).to_string() + origin).as_bytes())
}

impl Reference {
    pub fn of(&self, completion: &Completion) -> candle_core::Result<f64> {
        self.0
            .get(completion)
            .copied()
            .ok_or_else(|| candle_core::Error::msg(format!("no reference for {completion:?}")))
    }

    /// What of the batch it lacks, each once.
    pub fn lacks(&self, batch: &PreferenceBatch) -> Vec<Completion> {
        let unknown = batch.all().into_iter().filter(|completion| !self.0.contains_key(completion));
        BTreeSet::from_iter(unknown).into_iter().collect()
    }

    /// `scoring` has the starting model. A batch is scored on its own, so that its bits do not
    /// depend on where a run stops.
    pub fn add(&mut self, scoring: Scoring, batch: &PreferenceBatch) -> Result<()> {
        let completions = self.lacks(batch);
        let likelihoods = scoring.likelihoods(&completions)??;
        if !likelihoods.iter().all(|likelihood| likelihood.answer.is_finite()) {
            let problem =
                Problem::error(Code::NonFinite, "the starting model's output is not finite");
            return Err(problem.hint("check its weights, or set `train.precision=f32`").into());
        }
        self.0.extend(completions.into_iter().zip(likelihoods.iter().map(|it| it.answer)));
        Ok(())
    }

    /// The first rank reads it for all. A file that is damaged, or of another `origin`, gives nothing.
    pub fn read(path: &Path, origin: &str, team: &Team) -> Result<Self> {
        let read =
            || serde_json::from_slice::<Stored>(&files::read_limited(path, MOST_BYTES).ok()?).ok();
        let stored = (team.is_first() && path.is_file()).then(read).flatten();
        let entries = stored
            .filter(|it| it.digest == digest_of(&it.entries, origin))
            .map_or(Vec::new(), |it| it.entries);

        let (mut chunks, mut reference) = (entries.chunks(ENTRIES_AT_ONCE), Self::default());
        loop {
            let chunk = team.decided_by_first(|| Ok(chunks.next().unwrap_or_default().to_vec()))?;
            if chunk.is_empty() {
                return Ok(reference);
            }
            let keyed = |(part, prompt, answer, is_rejected, value)| {
                (Completion { part, prompt, answer, is_rejected }, value)
            };
            reference.0.extend(chunk.into_iter().map(keyed));
        }
    }

    pub fn write(&self, path: &Path, origin: &str) -> Result<()> {
        let entries = Vec::from_iter(
            self.0
                .iter()
                .map(|(it, &value)| (it.part, it.prompt, it.answer, it.is_rejected, value)),
        );
        let stored = Stored { digest: digest_of(&entries, origin), entries };
        files::write_atomically(path, serde_json::json!(stored).to_string().as_bytes())
    }
}
