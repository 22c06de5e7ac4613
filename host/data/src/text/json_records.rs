//! Streams the records of JSON Lines or of a JSON array, one at a time.
//!
//! It only finds where each record ends. Parsing is left to the caller, who can then do it in
//! parallel and go on after a bad record.

use std::io::BufRead;
use std::path::Path;
use std::sync::Arc;

use recipec_plan::{Code, Problem, Result};

use super::{MAX_RECORD_BYTES, Record, TextFile};
use recipec_store::files::IoContext;

pub(super) struct JsonRecords<'a> {
    file: TextFile<'a>,
    scanner: Scanner,
}

impl<'a> JsonRecords<'a> {
    pub fn new(file: TextFile<'a>) -> Self {
        Self {
            scanner: Scanner { line: 1, file: file.name.as_str().into(), ..Scanner::default() },
            file,
        }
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
                let problem = Problem::error(Code::TooLarge, message).at(format!(
                    "{}:{}",
                    path.display(),
                    scanner.record_line
                ));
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
    file: Arc<str>,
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
        self.depth = 0;
        self.in_string = false;
        self.escaped = false;
        self.records += 1;
        Record {
            line: self.record_line,
            number: self.records,
            bytes: std::mem::take(&mut self.record),
            file: self.file.clone(),
            defect: None,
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
