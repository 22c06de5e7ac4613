//! The sources, or the targets, of one file.

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use recipec_plan::schema::Source;
use recipec_plan::{Code, Problem, Result};
use serde_json::json;

use crate::corpus::{TokenFile, TokenWriter, megatron};
use crate::text::{Layout, Lines, TextInput, TextSettings};
use crate::unknown_tokens::UnknownTokens;
use crate::{Reading, TextCodec};
use recipec_store::Area;
use recipec_store::Task;
use recipec_store::cache_key;
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::Pinned;

/// Raise it whenever the same input would give other cache files.
const CACHE_VERSION: u32 = 2;
const LINES_PER_ROUND: usize = 1 << 14;

pub(super) struct Side {
    pub pinned: Pinned,
    pub unknown: UnknownTokens,
    settings: TextSettings,
    /// A document for each line.
    file: TokenFile,
    /// Of each line, whether binarising has added an end token to it.
    is_ended: Vec<bool>,
    /// The prefix of binarised sources. That of text is tokenized with it.
    prefix: Vec<u32>,
    eos: Option<u32>,
}

fn lines_of<'a>(
    pinned: &'a Pinned,
    settings: TextSettings,
    advance: impl Fn(u64) + Send + 'a,
) -> Result<Lines<'a>> {
    let refused = |message| {
        Problem::error(Code::UnsupportedInput, message)
            .at(pinned.path().display())
            .hint("bind a text file with one sentence on each line, or a Megatron prefix")
    };
    let input = TextInput::all_of(pinned)?
        .pop()
        .filter(|_| matches!(pinned.source(), Source::File { .. } | Source::Inline { .. }));
    let file = input
        .ok_or_else(|| refused("a folder cannot be one side of pairs"))?
        .open(settings, advance)?;
    if file.layout != Layout::Plain {
        return Err(refused("this holds records or a table, not lines of text").into());
    }
    Lines::new(file)
}

fn tokenize(pinned: &Pinned, prefix: &str, entry: &Path, reading: &Reading) -> Result<()> {
    let bytes = TextInput::all_of(pinned)?.iter().map(TextInput::bytes).sum();
    let task = Task::begin(reading.progress, "tokenizing", bytes);
    let mut lines = lines_of(pinned, reading.text, |bytes| task.advance(bytes))?;
    let mut writer = TokenWriter::create(&entry.join("lines"), reading.codec.spec().vocab_size)
        .or_cannot("write", entry)?;
    let mut unknown = UnknownTokens::default();
    loop {
        let round = std::iter::from_fn(|| lines.next_line().transpose())
            .take(LINES_PER_ROUND)
            .collect::<Result<Vec<_>>>()?;
        if round.is_empty() {
            writer.finish().or_cannot("write", entry)?;
            return files::write_value(&entry.join("unknown.json"), &unknown);
        }
        let encode = |line: &String| {
            if line.is_empty() {
                Ok(Vec::new())
            } else {
                reading.codec.encode(&format!("{prefix}{line}"))
            }
        };
        for ids in round.par_iter().map(encode).collect::<Result<Vec<_>>>()? {
            unknown += UnknownTokens::among(ids.iter().copied(), reading.codec);
            writer.push_document(&ids).or_cannot("write", entry)?;
        }
    }
}

fn ended_lines(file: &TokenFile, eos: Option<u32>) -> Result<Vec<bool>> {
    let mut is_ended = Vec::new();
    for first in (0..file.documents()).step_by(LINES_PER_ROUND) {
        let lines = first..file.documents().min(first + LINES_PER_ROUND as u64);
        let start = file.document_start(first);
        let ids = file.read(start..file.document_start(lines.end))?;
        let place = |line| (file.document_start(line) - start) as usize;
        let last_id = |line| ids[place(line)..place(line + 1)].last().copied();
        is_ended.extend(lines.map(|line| eos.is_some() && last_id(line) == eos));
    }
    Ok(is_ended)
}

impl Side {
    pub fn open(pinned: &Pinned, prefix: &str, reading: &Reading) -> Result<Self> {
        let (codec, data) = (reading.codec, reading.data);
        let ((file, unknown), prefix) = if let Source::Megatron { .. } = pinned.source() {
            let file = megatron::open(&pinned.path(), pinned, reading)?;
            ((file, UnknownTokens::default()), codec.encode(prefix.trim_end())?)
        } else {
            let settings = json!([codec.digest(), data.rules, data.encoding, prefix]);
            let key = cache_key(&json!([CACHE_VERSION, pinned.digest(), settings]).to_string());
            let produce = |entry: &Path| tokenize(pinned, prefix, entry, reading);
            let open = |entry: &Path| {
                let unknown = files::read_value(&entry.join("unknown.json"))?;
                Ok((TokenFile::open(&entry.join("lines"))?, unknown))
            };
            (reading.cached(pinned, (Area::Lines, &key), produce, open)?, Vec::new())
        };
        let (settings, eos) = (reading.text, codec.spec().special.eos);
        let is_ended = ended_lines(&file, eos)?;
        Ok(Self { pinned: pinned.clone(), unknown, settings, file, is_ended, prefix, eos })
    }

    pub fn path(&self) -> PathBuf {
        self.pinned.path()
    }

    /// Without the empty lines at the end.
    pub fn lines(&self) -> u64 {
        (0..self.file.documents()).rev().find(|&line| self.len(line) > 0).map_or(0, |last| last + 1)
    }

    /// Without an end token, which binarising may have added.
    pub fn len(&self, line: u64) -> u64 {
        match self.file.document_len(line) - u64::from(self.is_ended[line as usize]) {
            0 => 0,
            own => own + self.prefix.len() as u64,
        }
    }

    /// At most `room` ids of a line, between `start` and the end token.
    pub fn framed(&self, line: u64, start: Option<u32>, room: u64) -> Result<Vec<u32>> {
        let ids = self.prefix.iter().copied().chain(self.file.document(line)?);
        let kept = ids.take(self.len(line).min(room) as usize);
        Ok(start.into_iter().chain(kept).chain(self.eos).collect())
    }

    /// Some lines, in order, as they are written. Tokenizing may have changed them.
    pub fn texts(&self, codec: &TextCodec, wanted: &[u64]) -> Result<Vec<String>> {
        match (self.pinned.source(), self.pinned.watch()) {
            (Source::Megatron { .. }, _) => {
                let text = |&line: &u64| {
                    let mut ids = self.file.document(line)?;
                    ids.truncate(self.len(line) as usize);
                    codec.decode(&ids)
                };
                wanted.iter().map(text).collect()
            }
            (_, Some(watch)) => {
                watch.reading(&files::name_of(&self.path()), |_| self.written(wanted))
            }
            (_, None) => self.written(wanted),
        }
    }

    fn written(&self, wanted: &[u64]) -> Result<Vec<String>> {
        let mut lines = lines_of(&self.pinned, self.settings, |_| {})?;
        let mut texts = Vec::new();
        let mut next = 0;
        for &line in wanted {
            (next..line).try_for_each(|_| lines.next_line().map(drop))?;
            texts.push(lines.next_line()?.unwrap_or_default());
            next = line + 1;
        }
        Ok(texts)
    }
}
