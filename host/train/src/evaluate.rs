//! Measuring a model on held-out data: its loss, and its answers.

use recipec_data::{Dataset, HeldOut, Question, Sample};
use recipec_model::{Network, Resident};
use recipec_ops::{Backend, is_out_of_memory};
use recipec_plan::Result;
use recipec_report::Answer;
use recipec_store::Environment;
use recipec_store::inputs::Binding;

use crate::compute::infer;
use crate::objective::{CrossEntropy, HeldOutScores, Metrics, Objective, Preference};
use crate::ranks::Team;
use crate::reference::Reference;
use crate::scoring::{Scorer, Scoring};
use crate::starting_weights::StartingWeights;
use crate::trained::on_one_device;
use crate::{Decoding, Generator, Progress, Request, Sampling, Stop, Stored, Trained};

struct Alone<'a> {
    backend: &'a Backend,
    network: Network,
    team: Team,
}

impl Scorer for Alone<'_> {
    fn team(&self) -> &Team {
        &self.team
    }

    fn token_losses(&self, samples: &[Sample]) -> Result<Result<Vec<f32>>> {
        let losses = |samples: &[Sample]| {
            let passed = self
                .network
                .forward(self.backend, &Resident, samples, None, |head| head.losses()?.to_vec1())?;
            Ok(passed.map_or(Vec::new(), |(losses, _)| losses))
        };
        // This device may be smaller than the one that trained.
        let all = infer(|| match losses(samples) {
            Err(error) if is_out_of_memory(&error) => samples
                .chunks(1)
                .map(losses)
                .collect::<Result<Vec<_>, _>>()
                .map(|each| each.concat()),
            whole => whole,
        });
        all.map(Ok)
    }
}

impl Trained {
    /// Without dropout or smoothing; nothing, if there is nothing to measure. Where the loss has a
    /// reference, the starting model then takes this one's place on the device. `copies` say where it has moved.
    pub fn measure(
        self,
        dataset: &Dataset,
        (part, limit): (HeldOut, Option<u64>),
        copies: &[Binding],
        environment: Environment,
    ) -> Result<Metrics> {
        let Self { stored: Stored { plan, folder, .. }, backend, network } = self;
        let alone = |network| Alone { backend: &backend, network, team: Team::alone() };
        let trained = alone(network);
        let scoring = Scoring { scorer: &trained, dataset, settings: &plan.train };
        let Some(settings) = plan.preference() else {
            return CrossEntropy::of(&plan).measure(scoring, part, limit)?;
        };

        let source = settings
            .loss
            .has_reference()
            .then(|| StartingWeights::before_training(&plan, &folder, copies, environment));
        let source = source.transpose()?;
        let scores = HeldOutScores::of(scoring, part, limit)??;
        drop(trained);
        let mut reference = Reference::default();
        if let Some(source) = source {
            let starting = alone(on_one_device(&plan.model, &source, &backend)?);
            let scoring = Scoring { scorer: &starting, dataset, settings: &plan.train };
            scores.batches().try_for_each(|batch| reference.add(scoring, batch))?;
        }
        Preference::new(settings, reference).metrics_of(&scores)
    }
}

impl Generator<'_> {
    /// Without `beams`, answers are greedy and translations take the usual beam search. Without
    /// `max_tokens`, an answer has little more room than the expected one.
    pub fn answer(
        &self,
        dataset: &Dataset,
        part: HeldOut,
        limit: u64,
        (beams, max_tokens): (Option<usize>, Option<usize>),
    ) -> Result<Vec<Answer>> {
        const GREEDY: Sampling = Sampling { temperature: 0.0, top_k: None, top_p: None, seed: 0 };
        let decoding =
            beams.or(self.usual_beams()).map_or(Decoding::Sampled(GREEDY), Decoding::Beams);
        let request = |question: Result<Question>| {
            let Question { place, id, text, prompt, expected } = question?;
            // Room enough to tell an answer that ends in the right place from one that runs on. A
            // translation is scored, so its room must not come from the reference.
            let room = match prompt.source.len() {
                0 => dataset.codec().encode(&expected)?.len() + 16,
                source => 3 * source + 16,
            };
            let label =
                Answer { place, id, question: text, is_cut: false, expected, given: String::new() };
            Ok(Request { label, prompt, max_tokens: max_tokens.unwrap_or(room) })
        };
        let (mut answers, mut text) = (Vec::new(), String::new());
        self.generate(dataset.questions(part, limit).map(request), decoding, |asked, progress| {
            match progress {
                Progress::Start => text.clear(),
                Progress::Text(piece) => text += piece,
                Progress::End(_, stop) => answers.push(Answer {
                    is_cut: stop == Stop::Length,
                    given: text.trim().to_owned(),
                    ..asked.clone()
                }),
            }
            Ok(())
        })?;
        Ok(answers)
    }
}
