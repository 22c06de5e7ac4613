//! The rows of a CSV file, with commas, semicolons, tabs or bars between their cells.

use std::io::BufRead;
use std::path::PathBuf;

use recipec_plan::{Code, Problem, Result};

use super::TextFile;
use super::file::not_utf8;
use crate::files::IoContext;

/// Where two are as common in the header, the later one is taken.
const DELIMITERS: [u8; 4] = *b"|\t;,";

pub struct Rows<'a> {
    pub header: Vec<String>,
    reader: csv::Reader<Box<dyn BufRead + Send + 'a>>,
    path: PathBuf,
}

pub struct Row {
    pub line: u64,
    /// Without the white space around them. A bad row may have another number than the header.
    pub cells: Vec<String>,
}

impl<'a> Rows<'a> {
    pub fn new(file: TextFile<'a>) -> Result<Self> {
        let (mut reader, path) = (file.reader, file.path);
        let head = reader.fill_buf().or_cannot("read", &path)?;
        let first_line =
            head.trim_ascii_start().split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
        let unquoted = || first_line.split(|&byte| byte == b'"').step_by(2).flatten();
        let commonest = DELIMITERS
            .into_iter()
            .max_by_key(|mark| unquoted().filter(|byte| *byte == mark).count());
        // Excel may name the delimiter on a line of its own.
        let stated = first_line.strip_prefix(b"sep=").and_then(|rest| rest.first().copied());
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(stated.or(commonest).unwrap_or(b',')).has_headers(false).flexible(true);
        let mut rows = Self { header: Vec::new(), reader: builder.from_reader(reader), path };
        if stated.is_some() {
            rows.next_row()?;
        }
        let header = rows.next_row()?.map(|row| row.cells).unwrap_or_default();
        let repeated =
            header.iter().enumerate().find(|(place, name)| header[..*place].contains(name));
        let message = match repeated {
            _ if header.is_empty() => "the file is empty".to_owned(),
            _ if file.starts_with_record => "this is JSON, not CSV".to_owned(),
            Some((_, name)) => format!("two columns are called `{name}`"),
            None => return Ok(Self { header, ..rows }),
        };
        let problem = Problem::error(Code::UnsupportedInput, message).at(rows.path.display());
        Err(problem
            .hint("bind a CSV file whose first line gives each column a name of its own")
            .into())
    }

    /// Spreadsheets leave empty rows at the end, and empty cells at the right. Both are passed over.
    pub fn next_row(&mut self) -> Result<Option<Row>> {
        let mut record = csv::ByteRecord::new();
        while self
            .reader
            .read_byte_record(&mut record)
            .map_err(std::io::Error::from)
            .or_cannot("read", &self.path)?
        {
            let line = record.position().map_or(0, csv::Position::line);
            let text = |cell| std::str::from_utf8(cell).map(|text| text.trim().to_owned());
            let mut cells: Vec<_> = record
                .iter()
                .map(text)
                .collect::<Result<_, _>>()
                .map_err(|_| not_utf8(&self.path, line))?;
            if cells.iter().any(|cell| !cell.is_empty() && cell != "\u{1a}") {
                while cells.len() > self.header.len()
                    && cells.pop_if(|cell| cell.is_empty()).is_some()
                {}
                return Ok(Some(Row { line, cells }));
            }
        }
        Ok(None)
    }
}
