//! Tokenizes text and JSON records into the cache, in parallel and in bounded memory.

use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use recipec_plan::schema::Data;
use recipec_plan::wording::{brief, listed};
use recipec_plan::{Code, Problem, Problems, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cutter::{Cutter, Piece};
use super::writer::TokenWriter;
use super::{Shard, TokenFile};
use crate::Reading;
use crate::faults::{Faults, as_note};
use crate::text::{Layout, Record, Records, TextFile, TextInput};
use crate::unknown_tokens::UnknownTokens;
use recipec_store::Area;
use recipec_store::Task;
use recipec_store::cache_key;
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::Pinned;

/// Raise it whenever the same input would give other cache files.
const CACHE_VERSION: u32 = 3;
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
    /// Each is a document too.
    plain_texts: u64,
    unknown: UnknownTokens,
}

pub(super) fn cached(
    texts: &[TextInput],
    part: usize,
    pinned: &Pinned,
    reading: &Reading,
    problems: &mut Problems,
) -> Result<Shard> {
    let data = reading.data;
    let layouts: Vec<_> =
        texts.iter().map(|text| format!("{:?}", Layout::of_name(&text.name))).collect();
    // It tells the groups of one folder apart.
    let first = (!pinned.files().is_empty()).then_some((&texts[0].name, part));
    let settings = json!([data.fields, data.rules, data.encoding, data.delimiter, layouts, first]);
    let key = json!([CACHE_VERSION, pinned.digest(), reading.codec.digest(), settings]).to_string();
    let open = |entry: &Path| {
        let findings: Findings = files::read_value(&entry.join("findings.json"))?;
        Ok((TokenFile::open(&entry.join("corpus"))?, findings))
    };
    let produce = |entry: &Path| tokenize(texts, entry, reading);
    let (file, mut findings) =
        reading.cached(pinned, (Area::Tokens, &cache_key(&key)), produce, open)?;

    findings.faults.rename(&findings.name, &texts[0].name);
    findings.faults.found += findings.plain_texts * u64::from(findings.has_records);
    let mut faults = findings.faults.report(pinned, reading);
    faults.extend(findings.unknown.problem(&pinned.path(), reading));
    faults.stop_on_error()?;
    problems.extend(faults);
    if !findings.look_like_records.is_empty() {
        let names = listed(&findings.look_like_records);
        let message = format!("read as plain text, although it looks like JSON Lines: {names}");
        let hint = "to train on one field of each record, end the file's name in .jsonl";
        problems.push(Problem::warning(Code::UnsupportedInput, message).hint(hint));
    }
    let (has_records, file) = (findings.has_records, Arc::new(file));
    Ok(Shard { has_documents: has_records && file.documents() > 1, has_records, file, part })
}

fn tokenize(texts: &[TextInput], entry: &Path, reading: &Reading) -> Result<()> {
    let bytes = texts.iter().map(TextInput::bytes);
    let task = Task::begin(reading.progress, "tokenizing", bytes.sum());
    let writer = TokenWriter::create(&entry.join("corpus"), reading.codec.spec().vocab_size);
    let writer = writer.or_cannot("write", entry)?;
    let mut round =
        Round { reading, entry, writer, jobs: Vec::new(), bytes: 0, findings: Findings::default() };
    for input in texts {
        let file = input.open(reading.text, |bytes| task.advance(bytes))?;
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
        let mut cutter = Cutter::new(self.reading, PIECE_BYTES);
        file.for_each_piece(PIECE_BYTES / 2, |text| match cutter.push(text)? {
            Some(piece) => self.add(piece.len(), Job::Piece { piece, is_last: false }),
            None => Ok(()),
        })?;
        let Some(piece) = cutter.finish() else { return Ok(()) };
        self.findings.plain_texts += 1;
        self.add(piece.len(), Job::Piece { piece, is_last: true })
    }

    fn add_records(&mut self, file: TextFile) -> Result<()> {
        self.findings.has_records = true;
        let mut records = Records::new(file)?;
        self.findings.faults.remark(records.remark());
        while let Some(record) = records.next_record()? {
            self.findings.faults.found += 1;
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
                Encoded::LeftOut(why) => self.findings.faults.add(why),
                Encoded::Ids { ids, ends_document, unread } => {
                    self.findings.faults.pass_over(unread);
                    self.findings.unknown +=
                        UnknownTokens::among(ids.iter().copied(), reading.codec);
                    let writer = &mut self.writer;
                    writer
                        .push_sequence(&ids)
                        .and_then(|()| if ends_document { writer.end_document() } else { Ok(()) })
                        .or_cannot("write", self.entry)?
                }
            }
        }
        Ok(())
    }
}

enum Encoded {
    Ids { ids: Vec<u32>, ends_document: bool, unread: Vec<String> },
    LeftOut(Problem),
}

impl Job {
    fn encode(self, reading: &Reading) -> Result<Encoded> {
        let codec = reading.codec;
        let (body, starts_document, ends_document, unread) = match self {
            Self::Piece { piece, is_last } => {
                (piece.encode(codec)?, piece.starts_document(), is_last, Vec::new())
            }
            Self::Record(record) => match text_of(&record, reading.data) {
                Ok((text, _)) if text.trim().is_empty() => {
                    let blank = record.fault("a document is blank".into());
                    return Ok(Encoded::LeftOut(as_note(blank)));
                }
                Ok((text, unread)) => (encode_in_pieces(&text, reading)?, true, true, unread),
                Err(fault) => return Ok(Encoded::LeftOut(record.with_excerpt(fault))),
            },
        };
        let bos = codec.leading_id().filter(|&bos| starts_document && body.first() != Some(&bos));
        let eos =
            codec.spec().special.eos.filter(|&eos| ends_document && body.last() != Some(&eos));
        let ids = bos.into_iter().chain(body).chain(eos).collect();
        Ok(Encoded::Ids { ids, ends_document, unread })
    }
}

/// A whole book at once would take a hundred times its size.
fn encode_in_pieces(mut text: &str, reading: &Reading) -> Result<Vec<u32>> {
    let codec = reading.codec;
    if text.len() <= 2 * PIECE_BYTES {
        return codec.encode(text);
    }
    let mut cutter = Cutter::new(reading, PIECE_BYTES);
    let mut ids = Vec::new();
    while !text.is_empty() {
        let (start, rest) = text.split_at(text.ceil_char_boundary(PIECE_BYTES / 2));
        ids.extend(cutter.push(start)?.map_or(Ok(Vec::new()), |piece| piece.encode(codec))?);
        text = rest;
    }
    ids.extend(cutter.finish().map_or(Ok(Vec::new()), |piece| piece.encode(codec))?);
    Ok(ids)
}

/// With the fields that are not read.
fn text_of(record: &Record, data: &Data) -> Result<(String, Vec<String>), Problem> {
    let (mut fields, field) = (record.parse()?, &data.fields.text);
    let is_alike = |name: &&String| name.eq_ignore_ascii_case(field) && !data.has_first_rules();
    let name =
        fields.keys().find(is_alike).filter(|_| !fields.contains_key(field)).unwrap_or(field);
    let message = match fields.get(name) {
        Some(Value::String(_) | Value::Number(_)) => {
            let text = match fields.shift_remove(&name.clone()).unwrap_or_default() {
                Value::String(text) => text,
                number => number.to_string(),
            };
            return Ok((text, fields.keys().map(|name| format!("`{name}`")).collect()));
        }
        Some(other) => format!("`{field}` is not text: {}", brief(other)),
        None => format!("the record has no field `{field}`"),
    };
    let names = listed(fields.keys());
    let hint = format!("its fields are {names}; choose one with `--set data.fields.text=NAME`");
    Err(record.fault(message).hint(hint))
}
