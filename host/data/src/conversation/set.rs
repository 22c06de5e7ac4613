//! The usable conversations of all sources, divided into splits.

use std::path::Path;

use recipec_plan::estimate::Load;
use recipec_plan::schema::Part;
use recipec_plan::split::Split;
use recipec_plan::{Code, Plan, Problem, Problems, Result, Severity, parameters};
use serde_json::json;

use super::index::Index;
use super::pictures::Pictures;
use super::scan::{CACHE_VERSION, Scan, Size, findings};
use super::{Chat, Conversation, picture_count};
use crate::digest::cache_key;
use crate::inputs::Inputs;
use crate::records::{Questions, RecordSet};
use crate::{Extent, Question, Reading, Sample, TextCodec, files};

#[derive(Clone, Copy)]
struct Usable {
    source: u32,
    record: u32,
    size: Size,
}

pub(crate) struct Conversations {
    chat: Chat,
    pictures: Pictures,
    indexes: Vec<Index>,
    /// For training, validation and test: the usable records.
    pools: [Vec<Usable>; 3],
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
        let (mut roles, mut indexes) = (Vec::new(), Vec::new());
        for (part, input) in parts.into_iter().enumerate() {
            let Some(input) = input else { continue };
            for pinned in inputs.0.get(input)? {
                roles.push(part);
                indexes.push(problems.recover(Index::open(
                    pinned,
                    &reader.caption_prompt,
                    reading,
                )));
            }
        }
        let indexes: Vec<_> = indexes.into_iter().collect::<Option<_>>()?;

        let folder = reader
            .images
            .as_ref()
            .and_then(|input| Some((input, inputs.0.get_mut(input)?.first_mut()?)));
        let pictures = Pictures(folder.as_ref().map(|(_, pinned)| pinned.path()));
        let digest = problems.recover(pictures.digest(indexes.iter(), reading))?;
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
            problems.recover(pinned.settle_pictures(input, digest.clone()))?;
        }
        let settings = json!([
            CACHE_VERSION,
            digest,
            reading.codec.digest(),
            reader,
            plan.processors,
            plan.data.seq_len,
            plan.model.tokens_per_tile(),
            plan.model.decoder.vocab_size,
            plan.data.scan_samples
        ]);

        let mut all = Self { chat, pictures, indexes, pools: Default::default() };
        let (mut is_clean, mut trains_on_pictures) = (true, false);
        for (source, part) in roles.into_iter().enumerate() {
            let index = &all.indexes[source];
            let key = cache_key(&format!("{} {settings}", index.key));
            let produce = |entry: &Path| {
                files::write_value(
                    &entry.join("scan.json"),
                    &Scan::of(index, &all.chat, &all.pictures, reading)?,
                )
            };
            let scan = reading
                .cache
                .entry("scans", &key, produce, |entry| files::read_value(&entry.join("scan.json")));
            let scan: Scan = problems.recover(scan)?;
            let found = findings(index, &scan, reading);
            is_clean &= !found.has_errors();
            trains_on_pictures |=
                part == 0 && (scan.has_pictures || scan.sizes.len() < index.len());
            problems.extend(found);
            all.divide(source, part, &scan, split, parts);
        }
        if is_clean && parts[0].is_some() && plan.model.vision.is_some() && !trains_on_pictures {
            problems.push(without_pictures(plan));
        }
        is_clean.then_some(all)
    }

    /// An Energon folder has splits of its own. They serve where no input is bound for that part.
    fn divide(
        &mut self,
        source: usize,
        part: usize,
        scan: &Scan,
        split: Split,
        parts: [Option<&str>; 3],
    ) {
        let [train, validation, test] =
            self.indexes[source].summary.counts.map(|count| count as u64);
        let own =
            [0..train, train..train + validation, train + validation..train + validation + test];
        let ranges: Vec<_> = match part {
            0 => {
                let held_out = (1..3)
                    .filter(|&part| parts[part].is_none())
                    .map(|part| (part, own[part].clone()));
                split.ranges(train).into_iter().enumerate().chain(held_out).collect()
            }
            _ => vec![(part, own[if own[part].is_empty() { 0 } else { part }].clone())],
        };
        let sizes = scan.size_of_each(self.indexes[source].len());
        for (part, records) in ranges {
            let usable = records.filter_map(|record| {
                let size = *sizes.get(record as usize).filter(|size| size[0] > 0)?;
                Some(Usable { source: source as u32, record: record as u32, size })
            });
            self.pools[part].extend(usable);
        }
    }

    fn with<T>(
        &self,
        (part, place): (usize, u64),
        make: impl FnOnce(&Conversation, &[(String, Vec<u8>)]) -> Result<T, Problem>,
    ) -> Result<T> {
        let Usable { source, record, .. } = self.pools[part][place as usize];
        let index = &self.indexes[source as usize];
        let conversation = index.get(record as usize)?;
        let made = self
            .pictures
            .load(&conversation, &index.root)
            .and_then(|files| make(&conversation, &files));
        Ok(made.map_err(|fault| fault.at(&conversation.place))?)
    }
}

impl RecordSet for Conversations {
    fn count(&self, part: usize) -> u64 {
        self.pools[part].len() as u64
    }

    fn extent(&self, place: u64) -> Extent {
        let [tokens, supervised, lost, tiles] = self.pools[0][place as usize].size.map(u64::from);
        Extent { load: Load { tokens, supervised, source: 0, tiles }, lost }
    }

    fn sample(&self, codec: &TextCodec, part: usize, place: u64) -> Result<Sample> {
        self.with((part, place), |conversation, files| {
            self.chat.sample(codec, &conversation.turns, files)
        })
    }

    /// Each conversation up to its last answer, and that answer.
    fn questions<'a>(
        &'a self,
        codec: &'a TextCodec,
        part: usize,
        places: Vec<u64>,
    ) -> Questions<'a> {
        Box::new(places.into_iter().map(move |place| {
            self.with((part, place), |Conversation { place, turns, .. }, files| {
                let (asked, answer) = turns.split_at(turns.len() - 1);
                let prompt = self.chat.question(codec, asked, &files[..picture_count(asked)])?;
                Ok(Question {
                    place: place.clone(),
                    prompt,
                    expected: answer[0].text().trim().to_owned(),
                })
            })
        }))
    }
}

/// Text alone can train only the decoder.
fn without_pictures(plan: &Plan) -> Problem {
    let trains_decoder = parameters::list(&plan.model)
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
