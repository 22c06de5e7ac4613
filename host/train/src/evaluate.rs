//! Measuring a model on held-out data: its loss, and its answers.

use recipec_data::{Dataset, HeldOut, Sample};
use recipec_model::Network;
use recipec_ops::Kernels;
use recipec_plan::Result;
use recipec_plan::schema::Train;
use serde::Serialize;

use crate::engine::compute;
use crate::{Generator, KernelChoice, Sampling, Trained};

/// The mean loss without dropout or smoothing, if there is anything to measure.
pub(crate) fn mean_loss(
    network: &Network,
    kernels: &dyn Kernels,
    settings: &Train,
    mut samples: impl Iterator<Item = Result<Sample>>,
) -> Result<Option<f64>> {
    let (mut total, mut supervised) = (0.0, 0);
    loop {
        let batch: Vec<_> = samples
            .by_ref()
            .take(settings.micro_batch.min(settings.global_batch))
            .collect::<Result<_>>()?;
        if batch.is_empty() {
            return Ok((supervised > 0).then(|| total / supervised as f64));
        }
        total += compute(|| network.loss(kernels, &batch, None))?;
        supervised += batch.iter().map(Sample::supervised).sum::<usize>();
    }
}

impl Trained {
    pub fn mean_loss(
        &self,
        kernels: KernelChoice,
        samples: impl Iterator<Item = Result<Sample>>,
    ) -> Result<Option<f64>> {
        mean_loss(&self.network, kernels.kernels(), &self.plan.train, samples)
    }
}

/// A greedy answer beside the data's own.
#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    pub place: String,
    pub expected: String,
    pub given: String,
}

impl Generator<'_> {
    pub fn answer(&self, dataset: &Dataset, part: HeldOut, limit: u64) -> Result<Vec<Answer>> {
        const GREEDY: Sampling = Sampling { temperature: 0.0, top_k: None, top_p: None, seed: 0 };
        let mut answers = Vec::new();
        for question in dataset.questions(part, limit) {
            let (question, mut given) = (question?, String::new());
            // Room enough to tell an answer that ends in the right place from one that runs on.
            let max_tokens = dataset.codec().encode(&question.expected)?.len() + 16;
            self.generate(question.prompt, max_tokens, &GREEDY, |text| {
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
