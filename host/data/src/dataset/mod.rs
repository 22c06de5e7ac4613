//! A plan's data, ready to train on. `build`, `check` and `run` all open it the same way, so
//! what one accepts the others do.

mod extents;
mod late_faults;
mod preferences;

use crate::ledger::Kind;
use std::ops::Range;

use recipec_plan::random::Key;
use recipec_plan::rate::{RateCurve, total_steps};
use recipec_plan::schema::{Codec, Reader, Skipped};
use recipec_plan::split::{PARTS, Split};
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Plan, Problem, Problems, Result};

use self::late_faults::LateFaults;
pub use self::preferences::PreferenceBatch;
use crate::conversation::Conversations;
use crate::corpus::{self, Corpus, Pool};
use crate::ledger::{Accounts, Ledger};
use crate::order::Order;
use crate::pairs::Pairs;
use crate::records::{Questions, RecordSet};
use crate::table::Tables;
use crate::text::TextSettings;
use crate::{Chat, Question, Reading, Sample, SourceCodec, TextCodec};
use recipec_store::inputs::Inputs;
use recipec_store::{Environment, files};

pub struct Dataset {
    pub(crate) codec: TextCodec,
    pub(crate) samples: Samples,
    pub(crate) seq_len: usize,
    pub(crate) order: Key,
    /// Present after a sampled scan.
    pub(crate) late_faults: Option<LateFaults>,
    /// Whether a run of so many epochs ends with a short batch, instead of going into the next.
    pub(crate) ends_with_epoch: bool,
    skipped: Vec<Skipped>,
    ledger: Ledger,
    /// They keep its cache entries from being evicted.
    _leases: Vec<files::Lease>,
}

pub(crate) enum Samples {
    Windows(Box<Corpus>),
    Records(Box<dyn RecordSet>, Order),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeldOut {
    Validation = 1,
    Test = 2,
}

fn as_recorded(
    digest: &str,
    Kind { first, count, places }: Kind,
    inputs: &Inputs,
) -> Option<Skipped> {
    let (input, source) = inputs.0.iter().find_map(|(input, sources)| {
        Some((input.clone(), sources.iter().position(|pinned| pinned.digest() == digest)?))
    })?;
    Some(Skipped { input, source, reason: first.message, count, places })
}

/// Each held-out file that is bound for training too. A training folder is pinned without such files.
fn leaks<'a>(plan: &'a Plan, inputs: &'a Inputs) -> impl Iterator<Item = Problem> {
    let [train, held_out @ ..] = plan
        .data
        .inputs()
        .map(|input| input.and_then(|input| inputs.0.get(input)).map_or(&[][..], Vec::as_slice));
    let files = held_out.into_iter().flatten().filter(|_| !plan.data.allow_overlap).flat_map(
        move |pinned| {
            let is_copy = train.iter().any(|other| other.digest() == pinned.digest());
            let paths =
                Vec::from_iter(train.iter().flat_map(|other| files::resolved(&other.path())));
            let within = pinned.files().iter().map(|name| pinned.path().join(name));
            let within = within
                .filter(move |path| files::resolved(path).is_ok_and(|path| paths.contains(&path)));
            is_copy.then(|| pinned.path()).into_iter().chain(within)
        },
    );
    files.map(|path| {
        let name = files::name_of(&path);
        let hint = "bind other data, or hold out a share with `data.split`; if it is meant, \
                    `--set data.allow_overlap=true`";
        let problem =
            Problem::error(Code::Conflict, format!("`{name}` is both held out and trained on"))
                .hint(hint);
        if plan.data.has_first_rules() { problem.into_warning() } else { problem }
    })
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
        problems.extend(leaks(plan, inputs));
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
        let data = &plan.data;
        let Environment { cache, progress } = environment;
        let codec = problems.recover(plan.tokenizer().and_then(TextCodec::new))?;
        let text = problems.recover(TextSettings::of(data))?;
        for input in parts.into_iter().flatten() {
            problems.recover(
                inputs
                    .0
                    .get(input)?
                    .iter()
                    .try_for_each(|pinned| pinned.fetch(input, cache, progress)),
            )?;
        }
        let accounts = Accounts::default();
        let leases = std::sync::Mutex::default();
        let reading = Reading {
            data,
            codec: &codec,
            cache,
            progress,
            text,
            accounts: &accounts,
            leases: &leases,
        };
        let order = Key::new(plan.train.seed).named("order");
        let ordered = |records: Box<dyn RecordSet>| {
            let order = Order::new(plan, &*records, order);
            Samples::Records(records, order)
        };
        let samples = match (&data.reader, &codec.spec().codec) {
            (Reader::Table(reader), Codec::Table(table)) if !problems.has_errors() => ordered(
                Box::new(Tables::open((table, reader), parts, split, inputs, &reading, problems)?),
            ),
            // Validation has said why.
            (Reader::Table(_), _) | (_, Codec::Table(_)) => return None,
            (Reader::Text { .. }, _) => {
                Samples::Windows(corpus::open(parts, split, inputs, &reading, problems)?.into())
            }
            (Reader::Conversations(_), _) => {
                let chat = problems.recover(Chat::of(plan, &codec))??;
                ordered(Box::new(Conversations::open(
                    plan, chat, parts, split, inputs, &reading, problems,
                )?))
            }
            (Reader::Pairs(_), _) => {
                let sources = problems.recover(SourceCodec::of(plan))??;
                ordered(Box::new(Pairs::open(sources, parts, split, inputs, &reading, problems)?))
            }
        };
        let leases = leases.into_inner().unwrap_or_default();
        cache.trim();
        let ledger = accounts.ledger().clone();
        let skipped = accounts.skipped.into_inner().unwrap_or_default().into_iter();
        Some(Self {
            codec,
            samples,
            seq_len: data.seq_len,
            order,
            late_faults: data.scan_samples.map(|_| LateFaults::default()),
            ends_with_epoch: !data.has_first_rules(),
            ledger,
            _leases: leases,
            skipped: skipped
                .filter_map(|(digest, kind)| as_recorded(&digest, kind, inputs))
                .collect(),
        })
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    fn lack_of_training_data(&self) -> Option<Problem> {
        let Samples::Windows(corpus) = &self.samples else {
            let problem =
                Problem::error(Code::EmptyData, "no record is left for training").at("data.split");
            return (self.samples_per_epoch() == 0)
                .then(|| problem.hint("add data, or raise the training share"));
        };
        let (number, pool) =
            (1..).zip(&corpus.training).find(|(_, pool)| pool.windows(self.seq_len) == 0)?;
        let which = if corpus.training.len() > 1 {
            format!("source {number} of the blend")
        } else {
            "the training data".to_owned()
        };
        let message = format!(
            "{which} has {} tokens, and one sample takes {}",
            grouped(pool.tokens()),
            self.seq_len + 1
        );
        let hint = "add data, or shorten the samples with `--set seq_len=N`";
        Some(Problem::error(Code::EmptyData, message).at("data.seq_len").hint(hint))
    }

    fn check_sizes(&self, plan: &Plan, split: Split, problems: &mut Problems) {
        if let Some(problem) = self.lack_of_training_data() {
            problems.push(problem);
        } else if plan.train.epochs.is_some() {
            let steps = total_steps(&plan.train, self.samples_per_epoch());
            RateCurve::new(&plan.optimizer, steps).check(problems);
        }
        if plan.eval.patience.is_some() && (plan.eval.every.is_none() || !self.validates()) {
            let problem =
                Problem::error(Code::NoEffect, "no validation loss is measured on the way");
            problems.push(
                problem.at("eval.patience").hint("give the run validation data, and `eval.every`"),
            );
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
            Samples::Windows(corpus) => corpus.training.iter().map(Pool::tokens).sum(),
            Samples::Records(..) => self.extents().map(|(extent, _)| extent.load.length()).sum(),
        }
    }

    pub fn samples_per_epoch(&self) -> u64 {
        match &self.samples {
            Samples::Windows(corpus) => {
                corpus.training.iter().map(|pool| pool.windows(self.seq_len)).sum()
            }
            Samples::Records(_, order) => order.per_epoch(),
        }
    }

    pub fn validates(&self) -> bool {
        self.held_out_samples(HeldOut::Validation) > 0
    }

    /// A short last window counts, so that a small split is still measured.
    pub fn held_out_samples(&self, part: HeldOut) -> u64 {
        match &self.samples {
            Samples::Windows(corpus) => corpus.held_out[part as usize - 1]
                .tokens()
                .saturating_sub(1)
                .div_ceil(self.seq_len as u64),
            Samples::Records(all, _) => all.count(part as usize),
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
        let all = self.held_out_samples(part);
        let taken = self.measured_samples(part, limit);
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
        let samples = self.spread(part, limit, share).flat_map(move |place| match &self.samples {
            Samples::Windows(corpus) => {
                let window =
                    corpus.held_out[part as usize - 1].window_in_order(place, self.seq_len);
                vec![window.map(|window| Sample::from_window(&window))]
            }
            Samples::Records(all, _) => self.samples_of(&**all, part as usize, place),
        });
        samples.filter_map(|sample| self.tolerating(sample))
    }

    /// Held-out conversations without their last answer, or sources. Text and tables have none.
    pub fn questions(&self, part: HeldOut, limit: u64) -> impl Iterator<Item = Result<Question>> {
        let questions: Questions = match &self.samples {
            Samples::Windows(_) => Box::new(std::iter::empty()),
            Samples::Records(all, _) => all.questions(
                &self.codec,
                part as usize,
                self.spread(part, Some(limit), 0..limit).collect(),
            ),
        };
        questions.filter_map(|question| self.tolerating(question))
    }
}
