//! Tokenizes text and JSON records into the cache, in parallel and in bounded memory.

use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use recipec_plan::wording::{brief, listed};
use recipec_plan::{Code, Problem, Problems, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cutter::{Cutter, Piece};
use super::writer::TokenWriter;
use super::{Shard, TokenFile};
use crate::digest::cache_key;
use crate::faults::Faults;
use crate::files::{self, IoContext};
use crate::inputs::Pinned;
use crate::progress::Task;
use crate::text::{Layout, Record, Records, TextFile, TextInput, encoding_named};
use crate::{Reading, TextCodec};

/// Raise it whenever the same input would give other cache files.
const CACHE_VERSION: u32 = 2;
const PIECE_BYTES: usize = 64 << 10;
/// Text that is gathered for one round of parallel work.
const ROUND_BYTES: usize = 8 << 20;

/// What tokenizing found out, kept beside the tokens.
#[derive(Default, Serialize, Deserialize)]
struct Findings {
    /// Of the first file, when it was read.
    name: String,
    has_records: bool,
    /// Files that are named as text and begin like JSON Lines.
    look_like_records: Vec<String>,
    faults: Faults,
}

pub(super) fn cached(
    texts: &[TextInput],
    pinned: &Pinned,
    reading: &Reading,
    problems: &mut Problems,
) -> Result<Shard> {
    let data = reading.data;
    let layouts: Vec<_> =
        texts.iter().map(|text| format!("{:?}", Layout::of_name(text.name))).collect();
    let settings = json!([data.fields, data.encoding, layouts]);
    let key = json!([CACHE_VERSION, pinned.digest(), reading.codec.digest(), settings]).to_string();
    let open = |entry: &Path| {
        let findings: Findings = files::read_value(&entry.join("findings.json"))?;
        Ok((TokenFile::open(&entry.join("corpus"))?, findings))
    };
    let produce = |entry: &Path| tokenize(texts, entry, reading);
    let (file, mut findings) = reading.cache.entry("tokens", &cache_key(&key), produce, open)?;

    findings.faults.rename(&findings.name, texts[0].name);
    let mut faults = findings.faults.report(pinned, reading);
    faults.stop_on_error()?;
    problems.extend(faults);
    if !findings.look_like_records.is_empty() {
        let names = listed(&findings.look_like_records);
        let message = format!("read as plain text, although it looks like JSON Lines: {names}");
        let hint = "to train on one field of each record, end the file's name in .jsonl";
        problems.push(Problem::warning(Code::UnsupportedInput, message).hint(hint));
    }
    Ok(Shard { has_documents: findings.has_records && file.documents() > 1, file: Arc::new(file) })
}

fn tokenize(texts: &[TextInput], entry: &Path, reading: &Reading) -> Result<()> {
    let encoding = encoding_named(&reading.data.encoding)?;
    let bytes = texts.iter().map(TextInput::bytes);
    let task = Task::begin(reading.progress, "tokenizing", bytes.sum());
    let writer = TokenWriter::create(&entry.join("corpus"), reading.codec.spec().vocab_size);
    let writer = writer.or_cannot("write", entry)?;
    let mut round =
        Round { reading, entry, writer, jobs: Vec::new(), bytes: 0, findings: Findings::default() };
    for input in texts {
        let file = input.open(encoding, |bytes| task.advance(bytes))?;
        match file.layout {
            Layout::Plain => round.add_text(file)?,
            Layout::Records | Layout::Table => round.add_records(file)?,
        }
    }
    round.flush()?;
    let Round { writer, mut findings, .. } = round;
    findings.name = texts[0].name.to_owned();
    writer.finish().or_cannot("write", entry)?;
    files::write_value(&entry.join("findings.json"), &findings)
}

enum Job {
    Piece { piece: Piece, is_last: bool },
    Record(Record),
}

struct Round<'a> {
    reading: &'a Reading<'a>,
    entry: &'a Path,
    writer: TokenWriter,
    jobs: Vec<Job>,
    bytes: usize,
    findings: Findings,
}

impl Round<'_> {
    fn add_text(&mut self, file: TextFile) -> Result<()> {
        if file.starts_with_record {
            self.findings.look_like_records.push(files::name_of(&file.path));
        }
        let mut cutter = Cutter::new(self.reading.codec, PIECE_BYTES);
        file.for_each_piece(PIECE_BYTES / 2, |text| match cutter.push(text)? {
            Some(piece) => self.add(piece.len(), Job::Piece { piece, is_last: false }),
            None => Ok(()),
        })?;
        cutter
            .finish()
            .map_or(Ok(()), |piece| self.add(piece.len(), Job::Piece { piece, is_last: true }))
    }

    fn add_records(&mut self, file: TextFile) -> Result<()> {
        self.findings.has_records = true;
        let mut records = Records::new(file)?;
        self.findings.faults.remark(records.remark());
        while let Some(record) = records.next_record()? {
            self.add(record.bytes.len(), Job::Record(record))?;
        }
        Ok(())
    }

    fn add(&mut self, bytes: usize, job: Job) -> Result<()> {
        self.jobs.push(job);
        self.bytes += bytes + size_of::<Job>();
        if self.bytes >= ROUND_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let reading = self.reading;
        let encoded: Vec<_> = self.jobs.par_drain(..).map(|job| job.encode(reading)).collect();
        self.bytes = 0;
        for outcome in encoded {
            match outcome? {
                Encoded::Blank => {}
                Encoded::Bad(fault) => self.findings.faults.add(fault),
                Encoded::Ids { ids, ends_document } => self
                    .writer
                    .push_sequence(&ids)
                    .and_then(|()| if ends_document { self.writer.end_document() } else { Ok(()) })
                    .or_cannot("write", self.entry)?,
            }
        }
        Ok(())
    }
}

enum Encoded {
    Ids { ids: Vec<u32>, ends_document: bool },
    Blank,
    Bad(Problem),
}

impl Job {
    fn encode(self, reading: &Reading) -> Result<Encoded> {
        let codec = reading.codec;
        let (body, starts_document, ends_document) = match self {
            Self::Piece { piece, is_last } => {
                (piece.encode(codec)?, piece.starts_document(), is_last)
            }
            Self::Record(record) => match text_of(&record, &reading.data.fields.text) {
                Ok(text) if text.trim().is_empty() => return Ok(Encoded::Blank),
                Ok(text) => (encode_in_pieces(&text, codec)?, true, true),
                Err(fault) => return Ok(Encoded::Bad(record.with_excerpt(fault))),
            },
        };
        let bos = codec.leading_id().filter(|&bos| starts_document && body.first() != Some(&bos));
        let eos =
            codec.spec().special.eos.filter(|&eos| ends_document && body.last() != Some(&eos));
        Ok(Encoded::Ids { ids: bos.into_iter().chain(body).chain(eos).collect(), ends_document })
    }
}

/// A whole book at once would take a hundred times its size.
fn encode_in_pieces(mut text: &str, codec: &TextCodec) -> Result<Vec<u32>> {
    if text.len() <= 2 * PIECE_BYTES {
        return codec.encode(text);
    }
    let (mut cutter, mut ids) = (Cutter::new(codec, PIECE_BYTES), Vec::new());
    while !text.is_empty() {
        let (start, rest) = text.split_at(text.ceil_char_boundary(PIECE_BYTES / 2));
        ids.extend(cutter.push(start)?.map_or(Ok(Vec::new()), |piece| piece.encode(codec))?);
        text = rest;
    }
    ids.extend(cutter.finish().map_or(Ok(Vec::new()), |piece| piece.encode(codec))?);
    Ok(ids)
}

fn text_of(record: &Record, field: &str) -> Result<String, Problem> {
    let mut fields = record.parse()?;
    let hint = format!(
        "its fields are {}; choose one with `--set data.fields.text=NAME`",
        listed(fields.keys())
    );
    match fields.remove(field) {
        Some(Value::String(text)) => Ok(text),
        Some(Value::Number(number)) => Ok(number.to_string()),
        Some(other) => {
            Err(record.fault(format!("`{field}` is not text: {}", brief(&other))).hint(hint))
        }
        None => Err(record.fault(format!("the record has no field `{field}`")).hint(hint)),
    }
}
