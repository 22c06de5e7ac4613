//! The lines of a text file.

use std::io::{BufRead, Read};

use recipec_plan::{Code, Problem, Result};

use super::TextFile;
use super::decoding::undecodable;
use recipec_store::files::IoContext;

const MAX_LINE_BYTES: u64 = 4 << 20;

/// Only a line feed ends a line, as in the tools that count and align lines, unless the file has
/// none and carriage returns instead.
pub struct Lines<'a> {
    file: TextFile<'a>,
    end: u8,
    number: u64,
}

impl<'a> Lines<'a> {
    pub fn new(mut file: TextFile<'a>) -> Result<Self> {
        let head = file.reader.fill_buf().or_cannot("read", &file.path)?;
        let end = if head.contains(&b'\r') && !head.contains(&b'\n') { b'\r' } else { b'\n' };
        Ok(Self { file, end, number: 0 })
    }

    /// Without the white space around it.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let (mut line, path) = (Vec::new(), &self.file.path);
        let read = self.file.reader.by_ref().take(MAX_LINE_BYTES).read_until(self.end, &mut line);
        self.number += 1;
        match read.or_cannot("read", path)? as u64 {
            0 => Ok(None),
            MAX_LINE_BYTES => {
                let problem = Problem::error(
                    Code::TooLarge,
                    format!("a line is longer than {} MiB", MAX_LINE_BYTES >> 20),
                );
                Err(problem
                    .at(format!("{}:{}", path.display(), self.number))
                    .hint("write one sentence on each line")
                    .into())
            }
            _ => {
                let text = std::str::from_utf8(&line)
                    .map_err(|_| undecodable(path.display(), self.number))?;
                // Joined files bring a byte-order mark each.
                Ok(Some(text.trim_start_matches('\u{feff}').trim().to_owned()))
            }
        }
    }
}
