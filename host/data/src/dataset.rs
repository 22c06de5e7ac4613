//! A plan's data, ready to train on. `build`, `check` and `run` all open it the same way, so
//! what one accepts the others do.

use std::ops::Range;

use rayon::prelude::*;
use recipec_plan::random::Key;
use recipec_plan::rate::{RateCurve, total_steps};
use recipec_plan::split::{PARTS, Split};
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Plan, Problem, Problems, Result};

use crate::conversation::Conversations;
use crate::corpus::{self, Epoch, Pool};
use crate::inputs::Inputs;
use crate::permutation::Permutation;
use crate::text::encoding_named;
use crate::{Chat, Environment, Question, Reading, Sample, TextCodec};

pub struct Dataset {
    codec: TextCodec,
    samples: Samples,
    seq_len: usize,
    order: Key,
}

enum Samples {
    /// Training, validation and test.
    Windows(Box<[Pool; 3]>),
    Conversations(Box<Conversations>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeldOut {
    Validation = 1,
    Test = 2,
}

impl Dataset {
    /// Reads and checks all the data. It is usable only if no error was added to `problems`.
    pub fn open(
        plan: &Plan,
        inputs: &mut Inputs,
        environment: Environment,
        problems: &mut Problems,
    ) -> Option<Self> {
        let split = problems.recover(Split::parse(&plan.data.split))?;
        let dataset =
            Self::open_parts(plan, plan.data.inputs(), split, inputs, environment, problems)?;
        dataset.check_sizes(plan, split, problems);
        Some(dataset)
    }

    /// Reads all of one input as validation data, the way that the plan reads its own.
    pub fn open_held_out(
        plan: &Plan,
        input: &str,
        inputs: &mut Inputs,
        environment: Environment,
        problems: &mut Problems,
    ) -> Option<Self> {
        let split = problems.recover(Split::parse(&plan.data.split))?;
        Self::open_parts(plan, [None, Some(input), None], split, inputs, environment, problems)
    }

    fn open_parts(
        plan: &Plan,
        parts: [Option<&str>; 3],
        split: Split,
        inputs: &mut Inputs,
        environment: Environment,
        problems: &mut Problems,
    ) -> Option<Self> {
        let (data, Environment { cache, progress }) = (&plan.data, environment);
        let codec = problems.recover(plan.tokenizer().and_then(TextCodec::new))?;
        problems.recover(encoding_named(&data.encoding))?;
        for input in parts.into_iter().flatten() {
            problems.recover(
                inputs
                    .0
                    .get(input)?
                    .iter()
                    .try_for_each(|pinned| pinned.fetch(input, cache, progress)),
            )?;
        }
        let reading = Reading { data, codec: &codec, cache, progress };
        let samples = match problems.recover(Chat::of(plan, &codec))? {
            Some(chat) => Samples::Conversations(
                Conversations::open(plan, chat, parts, split, inputs, &reading, problems)?.into(),
            ),
            None => {
                Samples::Windows(corpus::open(parts, split, inputs, &reading, problems)?.into())
            }
        };
        Some(Self {
            codec,
            samples,
            seq_len: data.seq_len,
            order: Key::new(plan.train.seed).named("order"),
        })
    }

    fn check_sizes(&self, plan: &Plan, split: Split, problems: &mut Problems) {
        if self.samples_per_epoch() == 0 {
            let (tokens, needed) = (grouped(self.training_tokens()), self.seq_len + 1);
            let problem = match self.samples {
                Samples::Windows(_) => {
                    let message = format!(
                        "the training data has {tokens} tokens, and one sample takes {needed}"
                    );
                    let hint = "add data, or shorten the samples with `--set seq_len=N`";
                    Problem::error(Code::EmptyData, message).at("data.seq_len").hint(hint)
                }
                Samples::Conversations(_) => {
                    Problem::error(Code::EmptyData, "no conversation is left for training")
                        .at("data.split")
                        .hint("add data, or raise the training share")
                }
            };
            problems.push(problem);
        } else if plan.train.epochs.is_some() {
            let steps = total_steps(&plan.train, self.samples_per_epoch());
            RateCurve::new(&plan.optimizer, steps).check(problems);
        }
        for part in [HeldOut::Validation, HeldOut::Test] {
            let (index, name) = (part as usize, PARTS[part as usize]);
            let problem = match plan.data.inputs()[index] {
                _ if self.held_out_samples(part) > 0 => continue,
                Some(input) => Problem::error(
                    Code::EmptyData,
                    format!("the input `{input}` is too short to measure"),
                )
                .hint("add data to it"),
                None if split.has(index) => Problem::error(
                    Code::EmptyData,
                    format!("the split `{}` leaves no {name} data", plan.data.split),
                )
                .at("data.split")
                .hint(format!(
                    "raise the {name} share, or turn it off with `--set data.split=100`"
                )),
                None => continue,
            };
            problems.push(problem);
        }
    }

    pub fn codec(&self) -> &TextCodec {
        &self.codec
    }

    pub fn training_tokens(&self) -> u64 {
        match &self.samples {
            Samples::Windows(pools) => pools[0].tokens(),
            Samples::Conversations(all) => all.training_tokens(),
        }
    }

    pub fn samples_per_epoch(&self) -> u64 {
        match &self.samples {
            Samples::Windows(pools) => pools[0].windows(self.seq_len),
            Samples::Conversations(all) => all.count(0),
        }
    }

    /// The training samples of every epoch in turn.
    pub fn training(&self) -> TrainingStream<'_> {
        TrainingStream { dataset: self, epoch: None }
    }

    /// The supervised tokens in some samples of that stream, known without loading them.
    pub fn supervised_in(&self, samples: Range<u64>) -> u64 {
        match &self.samples {
            Samples::Windows(_) => (samples.end - samples.start) * self.seq_len as u64,
            Samples::Conversations(all) => {
                samples.map(|number| all.supervised(self.conversation_at(number))).sum()
            }
        }
    }

    fn conversation_at(&self, number: u64) -> u64 {
        let per_epoch = self.samples_per_epoch();
        Permutation::new(per_epoch, self.order.with(number / per_epoch)).at(number % per_epoch)
    }

    /// A short last window counts, so that a small split is still measured.
    pub fn held_out_samples(&self, part: HeldOut) -> u64 {
        match &self.samples {
            Samples::Windows(pools) => {
                pools[part as usize].tokens().saturating_sub(1).div_ceil(self.seq_len as u64)
            }
            Samples::Conversations(all) => all.count(part as usize),
        }
    }

    /// How many samples a measurement of at most `limit` takes.
    pub fn measured_samples(&self, part: HeldOut, limit: Option<u64>) -> u64 {
        self.held_out_samples(part).min(limit.unwrap_or(u64::MAX))
    }

    /// The places of some of those samples, which are spread evenly and the same each time.
    fn spread(
        &self,
        part: HeldOut,
        limit: Option<u64>,
        share: Range<u64>,
    ) -> impl Iterator<Item = u64> + use<> {
        let (all, taken) = (self.held_out_samples(part), self.measured_samples(part, limit));
        (share.start..share.end.min(taken))
            .map(move |place| (u128::from(place) * u128::from(all) / u128::from(taken)) as u64)
    }

    pub fn held_out(
        &self,
        part: HeldOut,
        limit: Option<u64>,
    ) -> impl Iterator<Item = Result<Sample>> {
        self.held_out_share(part, limit, 0..u64::MAX)
    }

    /// The samples of `held_out` that have these numbers. The others are not loaded.
    pub fn held_out_share(
        &self,
        part: HeldOut,
        limit: Option<u64>,
        share: Range<u64>,
    ) -> impl Iterator<Item = Result<Sample>> {
        self.spread(part, limit, share).map(move |place| match &self.samples {
            Samples::Windows(pools) => {
                Ok(Sample::from_window(&pools[part as usize].window_in_order(place, self.seq_len)))
            }
            Samples::Conversations(all) => all.sample(&self.codec, part as usize, place),
        })
    }

    /// Held-out conversations without their last answer. Text has none.
    pub fn questions(&self, part: HeldOut, limit: u64) -> impl Iterator<Item = Result<Question>> {
        self.spread(part, Some(limit), 0..limit).map_while(move |place| match &self.samples {
            Samples::Windows(_) => None,
            Samples::Conversations(all) => Some(all.question(&self.codec, part as usize, place)),
        })
    }
}

/// Never ends. A sample depends only on the seed and its place in the stream.
pub struct TrainingStream<'a> {
    dataset: &'a Dataset,
    epoch: Option<(u64, Epoch<'a>)>,
}

impl TrainingStream<'_> {
    /// Pictures are decoded on all cores.
    pub fn batch(&mut self, numbers: Range<u64>) -> Result<Vec<Sample>> {
        let Dataset { samples, codec, seq_len, order } = self.dataset;
        let per_epoch = self.dataset.samples_per_epoch();
        match samples {
            Samples::Conversations(all) => {
                let sample = |number| all.sample(codec, 0, self.dataset.conversation_at(number));
                numbers.into_par_iter().map(sample).collect()
            }
            Samples::Windows(pools) => {
                let window = |number: u64| {
                    let epoch = number / per_epoch;
                    self.epoch.take_if(|(current, _)| *current != epoch);
                    let fresh = || (epoch, Epoch::new(&pools[0], *seq_len, order.with(epoch)));
                    Sample::from_window(
                        &self.epoch.get_or_insert_with(fresh).1.window(number % per_epoch),
                    )
                };
                Ok(numbers.map(window).collect())
            }
        }
    }
}
