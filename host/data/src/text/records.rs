//! Streams the records of JSON Lines or of a JSON array, one at a time.
//!
//! It only finds where each record ends. Parsing is left to the caller, who can then do it in
//! parallel and go on after a bad record.

use std::io::BufRead;
use std::path::Path;

use recipec_plan::{Code, Problem, Result};
use serde_json::{Map, Value};

use super::TextFile;
use super::file::not_utf8;
use crate::files::IoContext;

const MAX_RECORD_BYTES: usize = 256 << 20;

pub struct Record {
    /// Where it starts, counted from 1.
    pub line: u64,
    /// Its place among the records, counted from 1.
    pub number: u64,
    pub(crate) bytes: Vec<u8>,
}

impl Record {
    pub fn parse(&self, path: &Path) -> Result<Map<String, Value>, Problem> {
        let text = std::str::from_utf8(&self.bytes).map_err(|_| not_utf8(path, self.line))?;
        let message = match serde_json::from_str(text)
            .or_else(|_| serde_json::from_str(&without_non_finite(text)))
        {
            Ok(Value::Object(fields)) => return Ok(fields),
            Ok(_) => "the record is not a JSON object".to_owned(),
            Err(error) => {
                let error = error.to_string();
                format!(
                    "the record is not valid JSON: {}",
                    error.split(" at line").next().unwrap_or("")
                )
            }
        };
        Err(self.fault(path, message).hint("each record is one JSON object"))
    }

    pub(crate) fn fault(&self, path: &Path, message: String) -> Problem {
        Problem::error(Code::BadSample, message).at(format!("{}:{}", path.display(), self.line))
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks, for missing numbers. They become null.
fn without_non_finite(text: &str) -> String {
    let mut in_string = false;
    let replace = |piece: &str| {
        let words = if in_string { &[][..] } else { &["NaN", "-Infinity", "Infinity"] };
        let backslashes = piece.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
        in_string ^= backslashes % 2 == 0;
        words.iter().fold(piece.to_owned(), |piece, word| piece.replace(word, "null"))
    };
    text.split_inclusive('"').map(replace).collect()
}

pub struct Records<'a> {
    file: TextFile<'a>,
    scanner: Scanner,
}

impl<'a> Records<'a> {
    pub fn new(file: TextFile<'a>) -> Self {
        Self { file, scanner: Scanner { line: 1, ..Scanner::default() } }
    }

    pub fn next_record(&mut self) -> Result<Option<Record>> {
        let (scanner, path) = (&mut self.scanner, &self.file.path);
        loop {
            let buffer = self.file.reader.fill_buf().or_cannot("read", path)?;
            if buffer.is_empty() {
                return scanner.finish(path);
            }
            let mut is_unread = false;
            let end = buffer.iter().position(|&byte| {
                is_unread = scanner.starts_next_record(byte);
                is_unread || scanner.ends_record(byte)
            });
            let used = end.map_or(buffer.len(), |index| index + usize::from(!is_unread));
            self.file.reader.consume(used);
            if scanner.record.len() > MAX_RECORD_BYTES {
                let message = format!("the record is longer than {} MiB", MAX_RECORD_BYTES >> 20);
                let problem = scanner.take().fault(path, message);
                return Err(problem.hint("use one record for each document").into());
            }
            if end.is_some() {
                return Ok(Some(scanner.take()));
            }
        }
    }
}

#[derive(Default)]
struct Scanner {
    line: u64,
    record: Vec<u8>,
    record_line: u64,
    depth: usize,
    in_string: bool,
    escaped: bool,
    in_array: bool,
    /// Whether a record outside an array has ended on the line where it began. From then on a
    /// line end ends a record, so one broken line cannot swallow those after it.
    one_per_line: bool,
    records: u64,
}

impl Scanner {
    /// An object at the very start of a line, where no value is due, follows a broken record.
    fn starts_next_record(&self, byte: u8) -> bool {
        let is_value_due =
            || matches!(self.record.trim_ascii_end().last(), Some(b':' | b'[' | b','));
        byte == b'{' && self.record.last() == Some(&b'\n') && !is_value_due()
    }

    fn ends_record(&mut self, byte: u8) -> bool {
        let is_line_end = byte == b'\n' || byte == b'\r';
        self.line += u64::from(byte == b'\n');
        if self.record.is_empty() {
            match byte {
                b'[' if !self.in_array && self.records == 0 => self.in_array = true,
                b']' if self.in_array => self.in_array = false,
                // Joined files bring a byte-order mark each, and old DOS tools end with 0x1a.
                b',' | 0xef | 0xbb | 0xbf | 0x1a => {}
                _ if byte.is_ascii_whitespace() => {}
                _ => {
                    self.record_line = self.line;
                    return self.push(byte);
                }
            }
            return false;
        }
        if is_line_end && (self.one_per_line || self.in_string || self.depth == 0) {
            return true;
        }
        self.push(byte)
    }

    fn push(&mut self, byte: u8) -> bool {
        self.record.push(byte);
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' if self.depth > 0 => {
                self.depth -= 1;
                self.one_per_line |=
                    self.depth == 0 && !self.in_array && self.line == self.record_line;
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }

    fn take(&mut self) -> Record {
        (self.depth, self.in_string, self.escaped) = (0, false, false);
        self.records += 1;
        Record {
            line: self.record_line,
            number: self.records,
            bytes: std::mem::take(&mut self.record),
        }
    }

    fn finish(&mut self, path: &Path) -> Result<Option<Record>> {
        if !self.record.is_empty() {
            return Ok(Some(self.take()));
        }
        if self.in_array {
            return Err(Problem::error(Code::InvalidJson, "the file ends inside its JSON array")
                .at(format!("{}:{}", path.display(), self.line))
                .hint("it is cut short, or a record lacks a closing bracket")
                .into());
        }
        Ok(None)
    }
}
