//! Measuring a model on held-out data: its loss, and its answers.

use recipec_data::{Dataset, HeldOut, Sample};
use recipec_model::{Head, Resident};
use recipec_ops::is_out_of_memory;
use recipec_plan::Result;
use recipec_report::Answer;

use crate::compute::infer;
use crate::objective::{self, LOSS, Totals};
use crate::ranks::micro_batch_of;
use crate::{Decoding, Generator, Sampling, Trained};

impl Trained {
    /// The mean loss without dropout or smoothing, if there is anything to measure.
    pub fn mean_loss(
        &self,
        mut samples: impl Iterator<Item = Result<Sample>>,
    ) -> Result<Option<f64>> {
        let objective = objective::of(&self.plan);
        let mut totals = Totals::new(&*objective);
        loop {
            let batch = samples.by_ref().take(micro_batch_of(&self.plan.train, 1));
            let batch = batch.collect::<Result<Vec<_>>>()?;
            if batch.is_empty() {
                return Ok(totals.mean(LOSS));
            }
            totals.count += objective.count(&batch) as f64;
            let mut add = |samples: &[Sample]| {
                let measure = |head: Head| objective.measure(head, samples);
                let result =
                    self.network.forward(&self.backend, &Resident, samples, None, measure)?;
                result.map_or(Ok(()), |(terms, _)| totals.add(&terms))
            };
            // This device may be smaller than the one that trained.
            infer(|| match add(&batch) {
                Err(error) if is_out_of_memory(&error) => batch.chunks(1).try_for_each(add),
                whole => whole,
            })?;
        }
    }
}

impl Generator<'_> {
    /// Without `beams`, answers are greedy and translations take the usual beam search.
    pub fn answer(
        &self,
        dataset: &Dataset,
        part: HeldOut,
        limit: u64,
        beams: Option<usize>,
    ) -> Result<Vec<Answer>> {
        const GREEDY: Sampling = Sampling { temperature: 0.0, top_k: None, top_p: None, seed: 0 };
        let decoding =
            beams.or(self.usual_beams()).map_or(Decoding::Sampled(GREEDY), Decoding::Beams);
        let mut answers = Vec::new();
        for question in dataset.questions(part, limit) {
            let (question, mut given) = (question?, String::new());
            // Room enough to tell an answer that ends in the right place from one that runs on. A
            // translation is scored, so its room must not come from the reference.
            let max_tokens = match question.prompt.source.len() {
                0 => dataset.codec().encode(&question.expected)?.len() + 16,
                source => 3 * source + 16,
            };
            self.generate(question.prompt, max_tokens, &decoding, |text| {
                given.push_str(text);
                Ok(())
            })?;
            answers.push(Answer {
                place: question.place,
                expected: question.expected,
                given: given.trim().to_owned(),
            });
        }
        Ok(answers)
    }
}
