//! Reads each record of a source into its index, or into its faults.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use recipec_plan::{Code, Problem, Result, file_ending};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::energon::{self, Energon, Member};
use super::record::{Read, Reader};
use super::webdataset::{self, Parts, is_shard};
use super::{Conversation, Picture, first_rules};
use crate::Reading;
use crate::division::files_by_part;
use crate::faults::{Faults, as_note};
use crate::text::{Layout, Records, TextInput};
use recipec_store::Task;
use recipec_store::files::inside;
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::Pinned;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    /// Records of the source's own training, validation and test splits, in that order.
    pub counts: [usize; 3],
    /// The training records and the weight of each folder that a metadataset blends.
    pub blend: Vec<(usize, f64)>,
    pub faults: Faults,
}

pub(super) struct Writer<'a> {
    entry: &'a Path,
    reader: Reader<'a>,
    reading: &'a Reading<'a>,
    records: BufWriter<File>,
    ends: BufWriter<File>,
    bytes: u64,
    /// Good or bad.
    training_records: u64,
    summary: Summary,
}

/// Parquet gives each object the fields of all its like, such as every tool's arguments.
pub(super) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}

impl<'a> Writer<'a> {
    pub fn create(entry: &'a Path, reader: Reader<'a>, reading: &'a Reading) -> Result<Self> {
        let create =
            |name| File::create(entry.join(name)).map(BufWriter::new).or_cannot("write", entry);
        let (records, ends) = (create("records")?, create("ends")?);
        Ok(Self {
            entry,
            reader,
            reading,
            records,
            ends,
            bytes: 0,
            training_records: 0,
            summary: Summary::default(),
        })
    }

    /// `bound` is the part that the source is bound for.
    pub fn read_all(mut self, pinned: &Pinned, bound: usize) -> Result<()> {
        if energon::is_among(pinned.files()) {
            for member in energon::members(&pinned.path(), pinned.files())? {
                self.read_member(pinned, &member)?;
            }
        } else {
            let task = |inputs: &[TextInput]| {
                let name = format!("reading {}", files::name_of(&pinned.path()));
                Task::begin(self.reading.progress, &name, inputs.iter().map(TextInput::bytes).sum())
            };
            let by_part = files_by_part(pinned, bound, self.reading.data)?;
            let task = task(&by_part.concat());
            for (part, input) in
                (0..3).flat_map(|part| by_part[part].iter().map(move |input| (part, input)))
            {
                if is_shard(&input.name) {
                    self.read_shard(&input.path, &input.name, part, self.reader, &BTreeSet::new())?;
                    task.advance(input.bytes());
                } else {
                    self.read_records(input, part, &task)?;
                }
            }
        }
        self.records.flush().and_then(|()| self.ends.flush()).or_cannot("write", self.entry)?;
        files::write_value(&self.entry.join("summary.json"), &self.summary)
    }

    fn read_member(
        &mut self,
        pinned: &Pinned,
        Member { prefix, own_part, part, weight }: &Member,
    ) -> Result<()> {
        let (root, before) = (pinned.path(), self.summary.counts[0]);
        let folder = inside(&root, prefix)?;
        let energon = Energon::open(&folder)?;
        let fields = Energon::fields(&folder, self.reader.fields)?;
        let named = |name: &String| format!("{prefix}{name}");
        pinned.folder_with(&Vec::from_iter(energon.files_for(*own_part).iter().map(named)))?;
        let reader = self.reader;
        let excluded = energon.excluded.iter().map(named).collect();
        for shard in energon.shards[*own_part].iter().map(named) {
            self.read_shard(
                &inside(&root, &shard)?,
                &shard,
                *part,
                Reader { fields: &fields, ..reader },
                &excluded,
            )?;
        }
        self.summary.blend.extend((*part == 0).then(|| (self.summary.counts[0] - before, *weight)));
        Ok(())
    }

    fn read(
        &self,
        reader: Reader,
        record: Map<String, Value>,
        embedded: Vec<Picture>,
    ) -> Result<Read, Problem> {
        match self.reading.data.has_first_rules() {
            true => Ok((
                first_rules::read(&record.into(), embedded, reader.fields, reader.caption_prompt)?,
                Vec::new(),
            )),
            false => reader.read(record, embedded),
        }
    }

    fn read_records(&mut self, input: &TextInput, part: usize, task: &Task) -> Result<()> {
        let file = input.open(self.reading.text, |bytes| task.advance(bytes))?;
        if file.layout == Layout::Plain && !file.starts_with_record {
            let problem = Problem::error(Code::UnsupportedInput, "this file holds no JSON records")
                .at(input.path.display());
            let hint = "bind conversations as JSON, JSON Lines, CSV, Parquet or .tar shards; `gpt` trains on text";
            return Err(problem.hint(hint).into());
        }
        let mut records = Records::new(file)?;
        self.summary.faults.remark(records.remark());
        let is_parquet = file_ending(&input.name) == "parquet";
        while let Some(record) = records.next_record()? {
            let read = record.parse().and_then(|mut fields| {
                fields.values_mut().filter(|_| is_parquet).for_each(drop_nulls);
                self.read(self.reader, fields, Vec::new())
            });
            // A JSON array may be one long line.
            let place = format!("{}:{} (record {})", input.name, record.line, record.number);
            self.push(read.map_err(|fault| record.with_excerpt(fault)), place, part)?;
        }
        Ok(())
    }

    fn read_shard(
        &mut self,
        path: &Path,
        name: &str,
        part: usize,
        reader: Reader,
        excluded: &BTreeSet<String>,
    ) -> Result<()> {
        webdataset::for_each_sample(path, name, |sample| {
            let place = format!("{name}/{}", sample.key);
            let parts = match excluded.contains(&place) {
                true => Err(as_note(Problem::error(
                    Code::BadSample,
                    "the folder's split file excludes a sample",
                ))),
                false => sample.into_parts(reader.fields, self.reading.data.has_first_rules()),
            };
            let read = parts.and_then(|Parts { record, pictures, unread }| {
                let (conversation, fields) = self.read(reader, record, pictures)?;
                Ok((conversation, [unread, fields].concat()))
            });
            self.push(read, place, part)
        })
    }

    fn push(&mut self, read: Result<Read, Problem>, place: String, part: usize) -> Result<()> {
        self.summary.faults.found += 1;
        self.training_records += u64::from(part == 0);
        if part == 0
            && self.reading.data.max_records.is_some_and(|most| self.training_records > most)
        {
            let note = Problem::note(Code::NoEffect, "a record lies beyond `data.max_records`");
            self.summary.faults.add(note.at(place));
            return Ok(());
        }
        let (conversation, unread) = match read {
            Ok(read) => read,
            Err(fault) => {
                self.summary.faults.add(fault.at(place));
                return Ok(());
            }
        };
        // Answers keep their record's `id`.
        self.summary.faults.pass_over(unread.into_iter().filter(|field| field != "id"));
        let text = json!(Conversation { place, ..conversation }).to_string();
        self.bytes += text.len() as u64;
        self.summary.counts[part] += 1;
        let written = self.records.write_all(text.as_bytes());
        written
            .and_then(|()| self.ends.write_all(&self.bytes.to_le_bytes()))
            .or_cannot("write", self.entry)
    }
}
