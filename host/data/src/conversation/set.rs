//! The usable conversations of all sources, divided into splits.

use std::ops::Range;
use std::path::Path;

use recipec_plan::estimate::Load;
use recipec_plan::schema::Part;
use recipec_plan::split::Split;
use recipec_plan::{Code, PictureLayout, Plan, Problem, Problems, Result, Severity, lower};
use serde_json::json;

use super::index::Index;
use super::pictures::Pictures;
use super::record::Reader;
use super::scan::{CACHE_VERSION, Piece, Scan, findings};
use super::{Chat, Conversation, picture_count};
use crate::division::parts_of;
use crate::records::{Preferences, Questions, RecordSet};
use crate::{Completion, Extent, Question, Reading, Sample, TextCodec};
use recipec_store::cache_key;
use recipec_store::inputs::Inputs;
use recipec_store::{Area, Environment, files};

#[derive(Clone, Copy)]
struct Usable {
    source: u32,
    record: u32,
    piece: Piece,
}

pub(crate) struct Conversations {
    chat: Chat,
    pictures: Pictures,
    indexes: Vec<Index>,
    /// For training, validation and test: the samples of the usable records.
    pools: [Vec<Usable>; 3],
    blend: Vec<(Range<u64>, f64)>,
}

impl Conversations {
    /// `parts` names the input of each split that has one.
    pub fn open(
        plan: &Plan,
        chat: Chat,
        parts: [Option<&str>; 3],
        split: Split,
        inputs: &mut Inputs,
        reading: &Reading,
        problems: &mut Problems,
    ) -> Option<Self> {
        let reader = plan.data.reader.conversations()?;
        let sees = reader.processor.is_some();
        let records = Reader {
            fields: &plan.data.fields,
            caption_prompt: &reader.caption_prompt,
            sees,
            preference: chat.loss(),
            only_asks: false,
        };
        let (mut roles, mut indexes) = (Vec::new(), Vec::new());
        for (part, input) in parts.into_iter().enumerate() {
            let Some(input) = input else { continue };
            for pinned in inputs.0.get(input)? {
                roles.push(part);
                indexes.push(problems.recover(Index::open(pinned, part, records, reading)));
            }
        }
        let indexes: Vec<_> = indexes.into_iter().collect::<Option<_>>()?;

        let folder = reader
            .images
            .as_ref()
            .and_then(|input| Some((input, inputs.0.get_mut(input)?.first_mut()?)));
        let mut pictures = Pictures(None);
        if let Some((input, pinned)) = folder {
            if parts[0].is_some() && !Pictures::are_named_in(&indexes) {
                let problem = Problem::warning(
                    Code::NoEffect,
                    "no record names a picture's file, so this is not read",
                );
                problems.push(
                    problem.at(pinned.path().display()).hint(format!(
                        "leave `{input}` out, or bind the `data` that names its files"
                    )),
                );
            }
            let names = problems.recover(Pictures::named_in(&indexes, &pinned.path()))?;
            let environment = Environment { cache: reading.cache, progress: reading.progress };
            pictures.0 =
                Some(problems.recover(pinned.settle_pictures(input, names, environment))?);
        }
        let settings = json!([
            CACHE_VERSION,
            pictures.0.as_ref().map(|watch| watch.digest()),
            reading.codec.digest(),
            reader,
            plan.processors,
            plan.data.seq_len,
            format!("{:?}", PictureLayout::of(&plan.model)),
            plan.model.decoder.vocab_size,
            plan.data.scan_samples,
            plan.preference().map(|settings| settings.plain_prompts)
        ]);

        let mut all =
            Self { chat, pictures, indexes, pools: Default::default(), blend: Vec::new() };
        let (mut is_clean, mut trains_on_pictures, mut sources) = (true, false, Vec::new());
        for (source, part) in roles.into_iter().enumerate() {
            let index = &all.indexes[source];
            let key = cache_key(&format!("{} {settings}", index.key));
            let produce = |entry: &Path| {
                files::write_value(
                    &entry.join("scan.json"),
                    &Scan::of(index, &all.chat, &all.pictures, reading)?,
                )
            };
            let open = |entry: &Path| files::read_value(&entry.join("scan.json"));
            let scan = reading.cached(&index.source, (Area::Scans, &key), produce, open);
            let scan: Scan = problems.recover(scan)?;
            let found = findings(index, &scan, reading);
            is_clean &= !found.has_errors();
            trains_on_pictures |=
                part == 0 && (scan.has_pictures || scan.pieces.len() < index.len());
            problems.extend(found);
            let first = all.pools[0].len() as u64;
            all.divide((source, part), scan, split, parts, reading);
            if part == 0 {
                sources.push(first..all.pools[0].len() as u64);
            }
        }
        // Side by side, a pair's answers would be each other's mismatched ones.
        all.pools[1..]
            .iter_mut()
            .for_each(|pool| pool.sort_by_key(|usable| usable.piece.is_second));
        if !all.blend.is_empty()
            && (reader.packing || inputs.0.get(&plan.data.train).is_some_and(|it| it.len() > 1))
        {
            let message =
                "a metadataset's weights cannot hold beside `packing`, or other training data";
            problems.push(
                Problem::error(Code::Conflict, message)
                    .at("data.train")
                    .hint("bind it alone, without `packing`"),
            );
        }
        if let Some(weights) = plan.data.weights.as_ref().filter(|_| is_clean && parts[0].is_some())
        {
            problems.recover(all.blend_by(weights, sources, reader.packing))?;
        }
        if is_clean && parts[0].is_some() && plan.model.vision.is_some() && !trains_on_pictures {
            problems.push(without_pictures(plan));
        }
        is_clean.then_some(all)
    }

    /// `sources` are the places of each training source's samples.
    fn blend_by(
        &mut self,
        weights: &[f64],
        sources: Vec<Range<u64>>,
        is_packed: bool,
    ) -> Result<()> {
        let refusal = |code, message: String, hint: &str| {
            Err(Problem::error(code, message).at("data.weights").hint(hint).into())
        };
        if is_packed || !self.blend.is_empty() {
            let message = "weights cannot hold beside `packing`, or a metadataset's own";
            return refusal(Code::Conflict, message.to_owned(), "leave one of them out");
        }
        if let Some(empty) = sources.iter().position(Range::is_empty) {
            let message = format!("source {} of the blend has no training record", empty + 1);
            return refusal(Code::EmptyData, message, "add data to it, or leave it out");
        }
        self.blend = sources.into_iter().zip(weights.iter().copied()).collect();
        Ok(())
    }

    /// A folder may have splits of its own. They serve where no input is bound for that part.
    fn divide(
        &mut self,
        (source, bound): (usize, usize),
        scan: Scan,
        split: Split,
        parts: [Option<&str>; 3],
        reading: &Reading,
    ) {
        let index = &self.indexes[source];
        let counts = index.summary.counts;
        let mut shares = parts_of(counts[0] as u64, split, reading.data);
        let own_parts = (0..3).flat_map(|part| std::iter::repeat_n(part, counts[part]));
        let mut ledger = reading.accounts.ledger();
        let first = self.pools[0].len();
        for (record, (own, pieces)) in own_parts.zip(scan.pieces_of_each(index.len())).enumerate() {
            let part = match (bound, own) {
                (0, 0) => shares.next(),
                (0, _) => Some(own).filter(|_| parts[own].is_none()),
                _ => Some(bound).filter(|_| own == if counts[bound] == 0 { 0 } else { bound }),
            };
            match part {
                _ if pieces.is_empty() => {}
                Some(part) => {
                    ledger.enter(part, 1);
                    let (source, record) = (source as u32, record as u32);
                    self.pools[part].extend(pieces.into_iter().map(|piece| Usable {
                        source,
                        record,
                        piece,
                    }));
                }
                None => ledger.leave_out("it is in a split that this input is not bound for", 1),
            }
        }
        if bound == 0 && index.summary.blend.len() > 1 {
            let own = &self.pools[0][first..];
            let place = |record: usize| {
                (first + own.partition_point(|usable| (usable.record as usize) < record)) as u64
            };
            let mut end = 0;
            for &(count, weight) in &index.summary.blend {
                end += count;
                self.blend.extend(
                    Some((place(end - count)..place(end), weight))
                        .filter(|(places, _)| !places.is_empty()),
                );
            }
        }
    }

    /// `make` is given the conversation up to the sample's last answer.
    fn with<T>(
        &self,
        (part, place): (usize, u64),
        make: impl FnOnce(&Conversation, &[(String, Vec<u8>)]) -> Result<T, Problem>,
    ) -> Result<T> {
        let Usable { source, record, piece } = self.pools[part][place as usize];
        let index = &self.indexes[source as usize];
        let conversation = index.get(record as usize)?;
        let turn = piece.turn.filter(|_| conversation.judgement.is_none());
        let conversation =
            turn.map(|turn| conversation.up_to(turn as usize + 1)).unwrap_or(conversation);
        let made = self
            .pictures
            .load(&conversation, Some(index))
            .and_then(|files| make(&conversation, &files));
        Ok(made.map_err(|fault| fault.at(&conversation.place))?)
    }
}

impl RecordSet for Conversations {
    fn count(&self, part: usize) -> u64 {
        self.pools[part].len() as u64
    }

    fn blend(&self) -> Option<Vec<(Range<u64>, f64)>> {
        (self.blend.len() > 1).then(|| self.blend.clone())
    }

    fn preferences(&self) -> Option<&dyn Preferences> {
        self.chat.loss().map(|_| self as _)
    }

    fn extent(&self, place: u64) -> Extent {
        let [tokens, supervised, lost, tiles, pixels] =
            self.pools[0][place as usize].piece.size.map(u64::from);
        Extent { load: Load { tokens, supervised, source: 0, tiles, pixels }, lost }
    }

    fn sample(&self, codec: &TextCodec, part: usize, place: u64) -> Result<Sample> {
        self.with((part, place), |conversation, files| {
            let is_untried = self.pools[part][place as usize].piece.turn.is_none();
            self.chat.sample(codec, conversation, files, is_untried)
        })
    }

    /// Each conversation up to its last answer, and that answer.
    fn questions<'a>(
        &'a self,
        codec: &'a TextCodec,
        part: usize,
        places: Vec<u64>,
    ) -> Questions<'a> {
        let is_good = move |&place: &u64| {
            let is_bad = |it: &Conversation, _: &_| {
                Ok(it.judgement.as_ref().is_some_and(|it| !it.is_desirable))
            };
            self.chat.loss().is_none()
                || !(self.pools[part][place as usize].piece.is_second
                    || self.with((part, place), is_bad).unwrap_or(false))
        };
        Box::new(places.into_iter().filter(is_good).map(move |place| {
            self.with((part, place), |conversation, files| {
                let last = conversation.turns.len() - 1;
                let files = &files[..picture_count(&conversation.turns[..last])];
                Ok(Question {
                    place: conversation.place.clone(),
                    id: conversation.id.clone(),
                    text: conversation.last_question(),
                    prompt: self.chat.question(codec, conversation.up_to(last), files)?,
                    expected: self.chat.expected(codec, conversation, last)?,
                })
            })
        }))
    }
}

impl Preferences for Conversations {
    fn is_paired(&self) -> bool {
        self.chat.is_paired()
    }

    fn chosen_labels(&self, place: u64) -> u64 {
        self.pools[0][place as usize].piece.chosen_labels.into()
    }

    fn completion(&self, codec: &TextCodec, completion: Completion) -> Result<Sample> {
        let Completion { part, prompt, answer, is_rejected } = completion;
        let sample = |place: u64| {
            let is_second = is_rejected || self.pools[part][place as usize].piece.is_second;
            self.with((part, place), |conversation, files| {
                self.chat.judged_sample(codec, conversation, files, (completion, is_second))
            })
        };
        if prompt == answer {
            sample(prompt)
        } else {
            Ok(self.chat.mismatched(sample(prompt)?, &sample(answer)?))
        }
    }
}

/// Text alone can train only the decoder.
fn without_pictures(plan: &Plan) -> Problem {
    let trains_decoder = lower(&plan.model)
        .parameters
        .iter()
        .any(|spec| spec.is_trained && spec.part == Part::Decoder);
    let (severity, outcome) = match trains_decoder {
        true => (Severity::Warning, "only the language model learns"),
        false => (Severity::Error, "with the language model frozen nothing would learn"),
    };
    Problem::new(
        severity,
        Code::NoEffect,
        format!("no training conversation has a picture, so {outcome}"),
    )
    .at("data.train")
    .hint("if the records do name pictures, say where with `--set data.fields.image=NAME`")
}
