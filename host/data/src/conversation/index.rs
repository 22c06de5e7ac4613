//! A source in the cache, in one form whatever its format, for random access.

use std::io;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use recipec_plan::{Code, Problem, Result};
use serde_json::json;

use super::Conversation;
use super::indexing::{Summary, Writer};
use super::record::Reader;
use crate::Reading;
use recipec_store::Area;
use recipec_store::cache_key;
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::Pinned;

/// Raise it whenever the same input would give other cache files.
const CACHE_VERSION: u32 = 6;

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
    pub fn open(pinned: &Pinned, part: usize, reader: Reader, reading: &Reading) -> Result<Self> {
        let data = reading.data;
        let key = json!([
            CACHE_VERSION,
            pinned.cache_identity(),
            data.fields,
            data.encoding,
            data.delimiter,
            data.rules,
            data.max_records,
            part,
            reader.caption_prompt,
            reader.sees,
            reader.preference
        ]);
        let key = cache_key(&key.to_string());
        let open = |entry: &Path| {
            let summary: Summary = files::read_value(&entry.join("summary.json"))?;
            let records = files::map(&entry.join("records"))?;
            let ends = files::map(&entry.join("ends"))?;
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
        let produce = |entry: &Path| Writer::create(entry, reader, reading)?.read_all(pinned, part);
        reading.cached(pinned, (Area::Conversations, &key), produce, open)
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
                .hint("run `recipec cache clear`")
                .into()
        })
    }
}
