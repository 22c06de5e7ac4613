//! The records of a file in any format: JSON objects, or a table's rows under their header.

use std::sync::Arc;

use recipec_plan::{Problem, Result};
use serde_json::Value;

use super::json_records::JsonRecords;
use super::ragged;
use super::{Layout, Record, Row, Rows, TextFile};

pub struct Records<'a>(Format<'a>);

enum Format<'a> {
    Json(JsonRecords<'a>),
    Table { rows: Rows<'a>, file: Arc<str>, count: u64 },
}

impl<'a> Records<'a> {
    pub fn new(file: TextFile<'a>) -> Result<Self> {
        Ok(Self(match file.layout {
            Layout::Table => Format::Table {
                file: file.name.as_str().into(),
                rows: Rows::new(file)?.verbatim(),
                count: 0,
            },
            Layout::Plain | Layout::Records => Format::Json(JsonRecords::new(file)),
        }))
    }

    pub(crate) fn remark(&self) -> Option<Problem> {
        if let Format::Table { rows, .. } = &self.0 { rows.remark() } else { None }
    }

    pub fn next_record(&mut self) -> Result<Option<Record>> {
        let (rows, file, count) = match &mut self.0 {
            Format::Json(records) => return records.next_record(),
            Format::Table { rows, file, count } => (rows, file, count),
        };
        let Some(Row { line, cells }) = rows.next_row()? else { return Ok(None) };
        *count += 1;
        let defect = ragged(&cells, rows.header.len());
        let text = match defect {
            Some(_) => cells.join(","),
            None => Value::from_iter(rows.header.iter().cloned().zip(cells)).to_string(),
        };
        Ok(Some(Record {
            line,
            number: *count,
            bytes: text.into_bytes(),
            file: file.clone(),
            defect,
        }))
    }
}
