//! Reads a source once into the cache, in one form whatever its format, for random access.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use recipec_plan::schema::Fields;
use recipec_plan::{Code, Problem, Problems, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::energon::Energon;
use super::{Conversation, messages, webdataset};
use crate::Reading;
use crate::digest::cache_key;
use crate::faults::Faults;
use crate::files::{self, IoContext};
use crate::inputs::{Pinned, inside};
use crate::progress::Task;
use crate::text::{Layout, Records, TextFile, TextInput, encoding_named};

/// Raise it whenever the same input would give other cache files.
const CACHE_VERSION: u32 = 3;

fn is_shard(name: &str) -> bool {
    name.ends_with(".tar")
}

/// The sorted relative names of the files that make up a folder of conversations.
pub fn conversation_files(folder: &Path) -> Result<Vec<String>> {
    if Energon::is_in(folder) {
        return Ok(Energon::open(folder)?.files());
    }
    let mut names = files::names_below(folder)?;
    // Tools that write shards leave JSON files of statistics beside them.
    let has_shards = names.iter().any(|name| is_shard(name));
    if has_shards {
        names.retain(|name| is_shard(name));
    } else {
        let is_wanted = Layout::chooser(&names, &[Layout::Records]);
        names.retain(|name| is_wanted(name));
    }
    if names.is_empty() {
        let problem = Problem::error(Code::EmptyData, "the folder holds no conversations")
            .at(folder.display());
        return Err(problem
            .hint(
                "bind JSON, CSV or Parquet files, WebDataset shards or an Energon folder; pictures go to `images`",
            )
            .into());
    }
    Ok(names)
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    /// Records of the source's own training, validation and test splits, in that order.
    pub counts: [usize; 3],
    pub faults: Faults,
}

pub(super) struct Index {
    pub key: String,
    pub summary: Summary,
    /// The source's folder, or its one file.
    pub root: PathBuf,
    pub source: Pinned,
    records: Mmap,
    /// Where each record ends.
    ends: Mmap,
}

impl Index {
    pub fn open(pinned: &Pinned, caption_prompt: &str, reading: &Reading) -> Result<Self> {
        let data = reading.data;
        let key = json!([
            CACHE_VERSION,
            pinned.cache_identity(),
            data.fields,
            data.encoding,
            caption_prompt
        ]);
        let key = cache_key(&key.to_string());
        let open = |entry: &Path| {
            let summary: Summary = files::read_value(&entry.join("summary.json"))?;
            let (records, ends) =
                (files::map(&entry.join("records"))?, files::map(&entry.join("ends"))?);
            let index = Self {
                key: key.clone(),
                summary,
                root: pinned.path(),
                source: pinned.clone(),
                records,
                ends,
            };
            let is_whole = index.ends.len() == 8 * index.len()
                && index.start(index.len()) == index.records.len();
            is_whole
                .then_some(index)
                .ok_or(io::Error::from(io::ErrorKind::InvalidData))
                .or_cannot("read", entry)
        };
        let produce =
            |entry: &Path| Writer::create(entry, caption_prompt, reading)?.read_all(pinned);
        reading.cache.entry("conversations", &key, produce, open)
    }

    pub fn len(&self) -> usize {
        self.summary.counts.iter().sum()
    }

    fn start(&self, record: usize) -> usize {
        record
            .checked_sub(1)
            .map_or(0, |before| u64::from_le_bytes(self.ends.as_chunks().0[before]) as usize)
    }

    pub fn get(&self, record: usize) -> Result<Conversation> {
        let bytes =
            self.records.get(self.start(record)..self.start(record + 1)).unwrap_or_default();
        serde_json::from_slice(bytes).map_err(|error| {
            Problem::error(Code::Io, format!("the cache is damaged: {error}"))
                .hint("delete the cache folder")
                .into()
        })
    }
}

struct Writer<'a> {
    entry: &'a Path,
    caption_prompt: &'a str,
    reading: &'a Reading<'a>,
    records: BufWriter<File>,
    ends: BufWriter<File>,
    bytes: u64,
    summary: Summary,
}

impl<'a> Writer<'a> {
    fn create(entry: &'a Path, caption_prompt: &'a str, reading: &'a Reading) -> Result<Self> {
        let create =
            |name| File::create(entry.join(name)).map(BufWriter::new).or_cannot("write", entry);
        let (records, ends) = (create("records")?, create("ends")?);
        Ok(Self {
            entry,
            caption_prompt,
            reading,
            records,
            ends,
            bytes: 0,
            summary: Summary::default(),
        })
    }

    fn read_all(mut self, pinned: &Pinned) -> Result<()> {
        let (root, fields) = (pinned.path(), &self.reading.data.fields);
        if Energon::is_among(pinned.files()) {
            let (energon, fields) = (Energon::open(&root)?, Energon::fields(&root, fields)?);
            pinned.folder_with(&energon.files())?;
            for (part, shards) in energon.shards.iter().enumerate() {
                for shard in shards {
                    self.read_shard(
                        &inside(&root, shard)?,
                        shard,
                        part,
                        &fields,
                        &energon.excluded,
                    )?;
                }
            }
        } else {
            for input in TextInput::all_of(pinned)? {
                match is_shard(input.name) {
                    true => {
                        self.read_shard(&input.path, input.name, 0, fields, &BTreeSet::new())?
                    }
                    false => self.read_records(&input)?,
                }
            }
        }
        self.records.flush().and_then(|()| self.ends.flush()).or_cannot("write", self.entry)?;
        files::write_value(&self.entry.join("summary.json"), &self.summary)
    }

    fn read_records(&mut self, input: &TextInput) -> Result<()> {
        let data = self.reading.data;
        let task =
            Task::begin(self.reading.progress, &format!("reading {}", input.name), input.bytes());
        let file: TextFile =
            input.open(encoding_named(&data.encoding)?, |bytes| task.advance(bytes))?;
        if file.layout == Layout::Plain && !file.starts_with_record {
            let problem = Problem::error(Code::UnsupportedInput, "this file holds no JSON records")
                .at(input.path.display());
            return Err(Problems::from(problem.hint(
                "bind conversations as JSON, JSON Lines, CSV, Parquet or .tar shards; `gpt` trains on text",
            )));
        }
        let mut records = Records::new(file)?;
        self.summary.faults.remark(records.remark());
        while let Some(record) = records.next_record()? {
            let read = |fields| {
                messages::read(
                    &serde_json::Value::Object(fields),
                    Vec::new(),
                    &data.fields,
                    self.caption_prompt,
                )
            };
            let conversation =
                record.parse().and_then(read).map_err(|fault| record.with_excerpt(fault));
            // A JSON array may be one long line.
            let place = format!("{}:{} (record {})", input.name, record.line, record.number);
            self.push(conversation, place, 0)?;
        }
        Ok(())
    }

    fn read_shard(
        &mut self,
        path: &Path,
        name: &str,
        part: usize,
        fields: &Fields,
        excluded: &BTreeSet<String>,
    ) -> Result<()> {
        webdataset::for_each_sample(path, name, |sample| {
            let place = format!("{name}/{}", sample.key);
            if excluded.contains(&place) {
                Ok(())
            } else {
                self.push(sample.read(fields, self.caption_prompt), place, part)
            }
        })
    }

    fn push(
        &mut self,
        conversation: Result<Conversation, Problem>,
        place: String,
        part: usize,
    ) -> Result<()> {
        let conversation = match conversation {
            Ok(conversation) => json!(Conversation { place, ..conversation }).to_string(),
            Err(fault) => {
                self.summary.faults.add(fault.at(place));
                return Ok(());
            }
        };
        self.bytes += conversation.len() as u64;
        self.summary.counts[part] += 1;
        let written = self.records.write_all(conversation.as_bytes());
        written
            .and_then(|()| self.ends.write_all(&self.bytes.to_le_bytes()))
            .or_cannot("write", self.entry)
    }
}
