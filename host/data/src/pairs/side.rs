//! The sources, or the targets, of one file.

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use recipec_plan::schema::Source;
use recipec_plan::{Code, Problem, Result};
use serde_json::json;

use crate::corpus::{TokenFile, TokenWriter};
use crate::digest::cache_key;
use crate::files::{self, IoContext};
use crate::inputs::Pinned;
use crate::progress::Task;
use crate::text::{Layout, Lines, TextInput, TextSettings};
use crate::unknown_tokens::UnknownTokens;
use crate::{Reading, TextCodec};

/// Raise it whenever the same input would give other cache files.
const CACHE_VERSION: u32 = 2;
const LINES_PER_ROUND: usize = 1 << 14;

pub(super) struct Side {
    pub pinned: Pinned,
    pub unknown: UnknownTokens,
    settings: TextSettings,
    /// A document for each line.
    file: TokenFile,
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

impl Side {
    pub fn open(pinned: &Pinned, prefix: &str, reading: &Reading) -> Result<Self> {
        let (codec, data) = (reading.codec, reading.data);
        let ((file, unknown), prefix) = if let Source::Megatron { .. } = pinned.source() {
            let file = TokenFile::open(&pinned.path())?;
            file.check_ids(&format!("{} 0", pinned.digest()), reading)?;
            ((file, UnknownTokens::default()), codec.encode(prefix.trim_end())?)
        } else {
            let settings = json!([codec.digest(), data.rules, data.encoding, prefix]);
            let key = cache_key(&json!([CACHE_VERSION, pinned.digest(), settings]).to_string());
            let produce = |entry: &Path| tokenize(pinned, prefix, entry, reading);
            let open = |entry: &Path| {
                let unknown = files::read_value(&entry.join("unknown.json"))?;
                Ok((TokenFile::open(&entry.join("lines"))?, unknown))
            };
            (reading.cache.entry("lines", &key, produce, open)?, Vec::new())
        };
        let (settings, eos) = (reading.text, codec.spec().special.eos);
        Ok(Self { pinned: pinned.clone(), unknown, settings, file, prefix, eos })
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
        let (stored, end) = (self.file.document_len(line), self.file.document_start(line + 1));
        let has_end = stored > 0 && self.file.ids(end - 1..end).next() == self.eos.map(i64::from);
        match stored - u64::from(has_end) {
            0 => 0,
            own => own + self.prefix.len() as u64,
        }
    }

    /// At most `room` ids of a line, between `start` and the end token.
    pub fn framed(&self, line: u64, start: Option<u32>, room: u64) -> Vec<u32> {
        let ids = self.prefix.iter().copied().chain(self.file.document(line));
        start
            .into_iter()
            .chain(ids.take(self.len(line).min(room) as usize))
            .chain(self.eos)
            .collect()
    }

    /// Some lines, in order, as they are written. Tokenizing may have changed them.
    pub fn texts(&self, codec: &TextCodec, wanted: &[u64]) -> Result<Vec<String>> {
        if let Source::Megatron { .. } = self.pinned.source() {
            let ids = |line| Vec::from_iter(self.file.document(line).take(self.len(line) as usize));
            return wanted.iter().map(|&line| codec.decode(&ids(line))).collect();
        }
        let (mut lines, mut texts, mut next) =
            (lines_of(&self.pinned, self.settings, |_| {})?, Vec::new(), 0);
        for &line in wanted {
            (next..line).try_for_each(|_| lines.next_line().map(drop))?;
            texts.push(lines.next_line()?.unwrap_or_default());
            next = line + 1;
        }
        Ok(texts)
    }
}
