//! The rows of a CSV file. The parser takes any stray quote for the start of a long cell, so each
//! row's quotes are checked against its bytes.

use std::io::{self, BufRead, Read};
use std::path::Path;

use recipec_plan::{Code, Problem, Result};

use super::decoding::undecodable;
use super::{MAX_RECORD_BYTES, dialect};
use recipec_store::files::IoContext;

const MOST_CELLS: usize = 100_000;

pub struct Row {
    pub line: u64,
    /// Without the white space around them. A bad row may have another number than the header.
    pub cells: Vec<String>,
}

/// Keeps what the parser has been given, from the start of its row on.
struct Recorder<'a> {
    source: Box<dyn BufRead + Send + 'a>,
    kept: Vec<u8>,
    /// Where the row starts in `kept`.
    start: usize,
}

impl Read for Recorder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.kept.drain(..std::mem::take(&mut self.start));
        let count =
            if self.kept.len() > MAX_RECORD_BYTES { 0 } else { self.source.read(buffer)? };
        self.kept.extend(&buffer[..count]);
        Ok(count)
    }
}

pub(super) struct CsvRows<'a> {
    reader: csv::Reader<Recorder<'a>>,
    delimiter: u8,
    checks_quotes: bool,
    /// Whether a cell in quotes keeps the white space around it.
    pub is_verbatim: bool,
}

impl<'a> CsvRows<'a> {
    pub fn new(source: Box<dyn BufRead + Send + 'a>, delimiter: u8, checks_quotes: bool) -> Self {
        let recorder = Recorder { source, kept: Vec::new(), start: 0 };
        Self {
            reader: dialect::reader(delimiter).from_reader(recorder),
            delimiter,
            checks_quotes,
            is_verbatim: false,
        }
    }

    /// Spreadsheets leave empty rows at the end, and empty cells at the right. Both are passed over.
    pub fn next(&mut self, width: usize, path: &Path) -> Result<Option<Row>> {
        let mut record = csv::ByteRecord::new();
        loop {
            let before = self.reader.position().clone();
            let has_row = self.reader.read_byte_record(&mut record).map_err(io::Error::from);
            if !has_row.or_cannot("read", path)? {
                return Ok(None);
            }
            let len = (self.reader.position().byte() - before.byte()) as usize;
            let Recorder { kept, start, .. } = self.reader.get_mut();
            let raw = &kept[std::mem::replace(start, *start + len)..][..len];
            let blank = raw.iter().take_while(|byte| b"\r\n".contains(byte)).count();
            let line = before.line() + line_ends(&raw[..blank]);
            let raw = &raw[blank..];

            let mut cells = Vec::from_iter(record.iter());
            let mut are_quoted = Vec::new();
            if self.checks_quotes && raw.contains(&b'"') {
                are_quoted = restore_quotes(&mut cells, raw, self.delimiter).map_err(|offset| {
                    let place = format!("{}:{}", path.display(), line + line_ends(&raw[..offset]));
                    Problem::error(
                        Code::BadSample,
                        "a quote opens a cell here, and does not end it",
                    )
                    .at(place)
                    .hint("put the whole cell in quotes, and double each quote inside it")
                })?;
            }
            if len > MAX_RECORD_BYTES || cells.len() > MOST_CELLS {
                let mib = MAX_RECORD_BYTES >> 20;
                let message = format!("a row is longer than {mib} MiB or {MOST_CELLS} cells");
                let problem = Problem::error(Code::TooLarge, message)
                    .at(format!("{}:{line}", path.display()));
                return Err(problem.hint("look for a quote that is never closed").into());
            }
            let text = |(cell, place): (&[u8], usize)| {
                let is_kept = self.is_verbatim && are_quoted.get(place) == Some(&true);
                str::from_utf8(cell)
                    .map(|text| if is_kept { text } else { text.trim() }.replace("\r\n", "\n"))
            };
            let cells = cells.into_iter().zip(0..).map(text).collect::<Result<Vec<_>, _>>();
            let mut cells = cells.map_err(|_| undecodable(path.display(), line))?;
            if cells.iter().any(|cell| !cell.is_empty() && cell != "\u{1a}") {
                while cells.len() > width && cells.pop_if(|cell| cell.is_empty()).is_some() {}
                return Ok(Some(Row { line, cells }));
            }
        }
    }
}

fn line_ends(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

/// A cell that only starts with a quotation, such as `"Weird Al" Yankovic`, is taken as it is
/// written. Says which cells are in quotes. The error is the place of a quote that has swallowed other cells or lines.
fn restore_quotes<'a>(
    cells: &mut [&'a [u8]],
    raw: &'a [u8],
    delimiter: u8,
) -> Result<Vec<bool>, usize> {
    let mut are_quoted = Vec::new();
    let is_end = |byte: &u8| [delimiter, b'\r', b'\n'].contains(byte);
    let mut start = 0;
    for cell in cells {
        let rest = raw.get(start..).unwrap_or_default();
        let quoted = if rest.starts_with(b"\"") { quoted_len(rest).ok_or(start)? } else { 0 };
        let len = quoted + rest[quoted..].iter().take_while(|byte| !is_end(byte)).count();
        if quoted > 0 && !rest[quoted..len].trim_ascii().is_empty() {
            if rest[..quoted].iter().any(is_end) {
                return Err(start);
            }
            *cell = &rest[..len];
        }
        are_quoted.push(quoted == len);
        start += len + 1;
    }
    Ok(are_quoted)
}

/// Up to and with the closing quote.
fn quoted_len(cell: &[u8]) -> Option<usize> {
    let mut len = 1;
    loop {
        len += cell[len..].iter().position(|&byte| byte == b'"')? + 1;
        if cell.get(len) != Some(&b'"') {
            return Some(len);
        }
        len += 1;
    }
}
