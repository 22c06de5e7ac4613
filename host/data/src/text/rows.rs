//! The rows of a table: a CSV file with any usual delimiter, or JSON records.

use std::collections::HashSet;
use std::io::BufRead;
use std::path::PathBuf;

use recipec_plan::{Code, Problem, Result};
use serde_json::{Map, Value};

use super::TextFile;
use super::csv_rows::{CsvRows, Row};
use super::dialect::Dialect;
use super::json_records::JsonRecords;
use recipec_store::files::IoContext;

pub struct Rows<'a> {
    pub header: Vec<String>,
    format: Format<'a>,
    path: PathBuf,
    /// The place and the text of what stands above the header.
    title: Option<(String, String)>,
}

enum Format<'a> {
    Csv(Box<CsvRows<'a>>),
    /// With the first row, which gave the header.
    Json(JsonRecords<'a>, Option<Row>),
}

impl<'a> Rows<'a> {
    pub fn new(file: TextFile<'a>) -> Result<Self> {
        let rows = if file.starts_with_record { Self::of_json(file)? } else { Self::of_csv(file)? };
        let mut names = HashSet::new();
        let message = match rows.header.iter().find(|name| !names.insert(*name)) {
            _ if rows.header.is_empty() => "the file is empty".to_owned(),
            Some(name) => format!("two columns are called `{name}`"),
            None => return Ok(rows),
        };
        let problem = Problem::error(Code::UnsupportedInput, message).at(rows.path.display());
        Err(problem
            .hint("bind a table whose first line gives each column a name of its own")
            .into())
    }

    fn of_csv(TextFile { mut reader, path, name, settings, .. }: TextFile<'a>) -> Result<Self> {
        let Dialect { delimiter, is_stated, title_rows } =
            Dialect::of(reader.fill_buf().or_cannot("read", &path)?, settings);
        let format = Format::Csv(CsvRows::new(reader, delimiter, !settings.has_first_rules).into());
        let mut rows = Self { header: Vec::new(), format, path, title: None };
        if is_stated {
            rows.next_row()?;
        }
        for _ in 0..title_rows {
            let title =
                rows.next_row()?.map(|row| (format!("{name}:{}", row.line), row.cells.join(" ")));
            rows.title = rows.title.or(title);
        }
        rows.header = rows.next_row()?.map(|row| row.cells).unwrap_or_default();
        Ok(rows)
    }

    fn of_json(file: TextFile<'a>) -> Result<Self> {
        let path = file.path.clone();
        let mut records = JsonRecords::new(file);
        let (mut header, mut first) = (Vec::new(), None);
        if let Some(record) = records.next_record()? {
            let fields = record.parse()?;
            header.extend(fields.keys().cloned());
            first = Some(Row { line: record.line, cells: cells_of(fields, &header) });
        }
        Ok(Self { header, format: Format::Json(records, first), path, title: None })
    }

    /// JSON records whose fields are all in `header`.
    pub(super) fn under(header: Vec<String>, file: TextFile<'a>) -> Self {
        let path = file.path.clone();
        Self { header, format: Format::Json(JsonRecords::new(file), None), path, title: None }
    }

    /// For text, in which indentation counts.
    pub(super) fn verbatim(mut self) -> Self {
        if let Format::Csv(rows) = &mut self.format {
            rows.is_verbatim = true;
        }
        self
    }

    /// Says what was taken for a title.
    pub(crate) fn remark(&self) -> Option<Problem> {
        let (place, text) = self.title.as_ref()?;
        let message = format!(
            "this is taken as a title and passed over, and the header as {}",
            recipec_plan::wording::listed(&self.header)
        );
        let note = Problem::note(Code::SkippedFiles, message).at(place);
        Some(
            super::with_excerpt(note, text.as_bytes())
                .hint("if it is the header, quote the cells below it"),
        )
    }

    pub fn next_row(&mut self) -> Result<Option<Row>> {
        match &mut self.format {
            Format::Json(_, first @ Some(_)) => Ok(first.take()),
            Format::Json(records, None) => {
                let row = |record: super::Record| {
                    Ok(Row { line: record.line, cells: cells_of(record.parse()?, &self.header) })
                };
                records.next_record()?.map(row).transpose()
            }
            Format::Csv(reader) => reader.next(self.header.len(), &self.path),
        }
    }
}

/// The fault of a row that is not as wide as its header.
pub(crate) fn ragged(cells: &[String], width: usize) -> Option<Problem> {
    (cells.len() != width).then(|| {
        let count = cells.len();
        let message =
            format!("a row has another number of cells than the header: {count}, not {width}");
        Problem::error(Code::BadSample, message)
            .hint("correct the row; quote a cell that holds the delimiter")
    })
}

/// An absent field is an empty cell, and one that the header lacks is a cell too many.
fn cells_of(mut fields: Map<String, Value>, header: &[String]) -> Vec<String> {
    let text = |value: Value| match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    };
    let known: Vec<_> =
        header.iter().map(|name| fields.swap_remove(name).unwrap_or_default()).collect();
    known.into_iter().chain(fields.into_values()).map(text).collect()
}
