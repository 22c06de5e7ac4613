//! A plan's data, ready to train on. `build`, `check` and `run` all open it the same way, so
//! what one accepts the others do.

use recipec_plan::random::Key;
use recipec_plan::rate::{RateCurve, total_steps};
use recipec_plan::split::{PARTS, Split};
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Plan, Problem, Problems};

use crate::corpus::{Epoch, Pool, Reading, Span};
use crate::inputs::Inputs;
use crate::text::encoding_named;
use crate::{Cache, Progress, Sample, TextCodec};

pub struct Dataset {
    codec: TextCodec,
    /// Training, validation and test.
    pools: [Pool; 3],
    seq_len: usize,
    order: Key,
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
        inputs: &Inputs,
        cache: &Cache,
        progress: &dyn Progress,
        problems: &mut Problems,
    ) -> Option<Self> {
        let data = &plan.data;
        let codec = problems.recover(plan.tokenizer().and_then(TextCodec::new))?;
        let split = problems.recover(Split::parse(&data.split))?;
        problems.recover(encoding_named(&data.encoding))?;
        let reading = Reading { data, codec: &codec, cache, progress };

        let mut pools: [Pool; 3] = Default::default();
        let mut all_read = true;
        for (part, input) in data.inputs().into_iter().enumerate() {
            let Some(input) = input else { continue };
            for pinned in inputs.0.get(input)? {
                let shards = reading.shards(pinned, problems).and_then(|shards| {
                    if shards.iter().any(|shard| shard.file.tokens() > 0) {
                        return Ok(shards);
                    }
                    let problem = Problem::error(Code::EmptyData, "the corpus holds no text");
                    Err(problem
                        .at(pinned.path().display())
                        .hint("bind a file with text in it")
                        .into())
                });
                all_read &= shards.is_ok();
                for shard in problems.recover(shards).into_iter().flatten() {
                    let file = &shard.file;
                    let spans = match shard.has_documents {
                        _ if part > 0 => {
                            pools[part].push(Span::of_tokens(file, 0..file.tokens()));
                            continue;
                        }
                        true => split
                            .ranges(file.documents())
                            .map(|range| Span::of_documents(file, range)),
                        false => {
                            split.ranges(file.tokens()).map(|range| Span::of_tokens(file, range))
                        }
                    };
                    pools.iter_mut().zip(spans).for_each(|(pool, span)| pool.push(span));
                }
            }
        }
        let order = Key::new(plan.train.seed).named("order");
        let dataset = all_read.then_some(Self { codec, pools, seq_len: data.seq_len, order })?;
        dataset.check_sizes(plan, split, problems);
        Some(dataset)
    }

    fn check_sizes(&self, plan: &Plan, split: Split, problems: &mut Problems) {
        if self.samples_per_epoch() == 0 {
            let (tokens, needed) = (grouped(self.training_tokens()), self.seq_len + 1);
            let message =
                format!("the training data has {tokens} tokens, and one sample takes {needed}");
            let hint = "add data, or shorten the samples with `--set seq_len=N`";
            problems.push(Problem::error(Code::EmptyData, message).at("data.seq_len").hint(hint));
        } else if plan.train.epochs.is_some() {
            let steps = total_steps(&plan.train, self.samples_per_epoch());
            RateCurve::new(&plan.optimizer, steps).check(problems);
        }
        for part in [HeldOut::Validation, HeldOut::Test] {
            let (index, name) = (part as usize, PARTS[part as usize]);
            let is_wanted = split.has(index) || plan.data.inputs()[index].is_some();
            if is_wanted && self.held_out_samples(part) == 0 {
                let message = format!("the split `{}` leaves no {name} data", plan.data.split);
                let hint =
                    format!("raise the {name} share, or turn it off with `--set data.split=100`");
                problems.push(Problem::error(Code::EmptyData, message).at("data.split").hint(hint));
            }
        }
    }

    pub fn codec(&self) -> &TextCodec {
        &self.codec
    }

    pub fn training_tokens(&self) -> u64 {
        self.pools[0].tokens()
    }

    pub fn samples_per_epoch(&self) -> u64 {
        self.pools[0].windows(self.seq_len)
    }

    /// The training samples of every epoch in turn, after the first `consumed`.
    pub fn training(&self, consumed: u64) -> TrainingStream<'_> {
        TrainingStream { dataset: self, next: consumed, epoch: None }
    }

    /// A short last window counts, so that a small split is still measured.
    pub fn held_out_samples(&self, part: HeldOut) -> u64 {
        self.pools[part as usize].tokens().saturating_sub(1).div_ceil(self.seq_len as u64)
    }

    /// At most `limit` samples, spread evenly and the same each time.
    pub fn held_out(&self, part: HeldOut, limit: Option<u64>) -> impl Iterator<Item = Sample> {
        let all = self.held_out_samples(part);
        let taken = limit.map_or(all, |limit| limit.min(all));
        (0..taken).map(move |place| {
            let index = (u128::from(place) * u128::from(all) / u128::from(taken)) as u64;
            Sample::from_window(&self.pools[part as usize].window_in_order(index, self.seq_len))
        })
    }
}

/// Never ends. A sample depends only on the seed and its place in the stream.
pub struct TrainingStream<'a> {
    dataset: &'a Dataset,
    next: u64,
    epoch: Option<(u64, Epoch<'a>)>,
}

impl Iterator for TrainingStream<'_> {
    type Item = Sample;

    fn next(&mut self) -> Option<Sample> {
        let Dataset { pools, seq_len, order, .. } = self.dataset;
        let per_epoch = self.dataset.samples_per_epoch();
        let (number, place) = (self.next.checked_div(per_epoch)?, self.next % per_epoch);
        self.next += 1;
        self.epoch.take_if(|(current, _)| *current != number);
        let fresh = || (number, Epoch::new(&pools[0], *seq_len, order.with(number)));
        Some(Sample::from_window(&self.epoch.get_or_insert_with(fresh).1.window(place)))
    }
}
