//! Streams a file to a guest through the host's own readers, so that it sees what training will.

use std::path::Path;

use recipec_data::files;
use recipec_data::text::{Lines, Records, Rows, TextFile, encoding_named};
use recipec_plan::{Code, Problem, Result};
use recipec_sandbox::GuestRecords;
use serde::Deserialize;
use serde_json::Value;

const MOST_RECORDS: u32 = 10_000;
const BATCH_BYTES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    encoding: Option<String>,
    #[serde(default)]
    format: Format,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// Objects.
    #[default]
    Json,
    /// Strings.
    Lines,
    /// Lists of strings, with the header first. Rows of another length are left out.
    Csv,
}

struct Stream<Next>(Next);

impl<Next: FnMut() -> Result<Option<Value>> + Send> GuestRecords for Stream<Next> {
    fn next(&mut self, limit: u32) -> Result<Option<String>> {
        let mut batch = String::new();
        for _ in 0..limit.clamp(1, MOST_RECORDS) {
            let Some(record) = self.0()? else { break };
            batch += &format!("{}{record}", if batch.is_empty() { '[' } else { ',' });
            if batch.len() >= BATCH_BYTES {
                break;
            }
        }
        Ok((!batch.is_empty()).then(|| batch + "]"))
    }
}

pub(crate) fn open(
    path: &Path,
    options: &str,
    usual_encoding: &str,
) -> Result<Box<dyn GuestRecords>> {
    let Options { encoding, format } = serde_json::from_str(options).map_err(|error| {
        Problem::error(Code::InvalidValue, format!("bad options for reading records: {error}"))
    })?;
    let encoding = encoding_named(encoding.as_deref().unwrap_or(usual_encoding))?;
    let file = TextFile::open(path, &files::name_of(path), encoding, |_| {})?;
    Ok(match format {
        Format::Json => {
            let mut records = Records::new(file)?;
            Box::new(Stream(move || {
                Ok(records
                    .next_record()?
                    .map(|record| record.parse())
                    .transpose()?
                    .map(Value::from))
            }))
        }
        Format::Lines => {
            let mut lines = Lines::new(file)?;
            Box::new(Stream(move || Ok(lines.next_line()?.map(Value::from))))
        }
        Format::Csv => {
            let mut rows = Rows::new(file)?;
            let mut header = Some(Value::from(rows.header.clone()));
            Box::new(Stream(move || {
                while header.is_none()
                    && let Some(row) = rows.next_row()?
                {
                    if row.cells.len() == rows.header.len() {
                        return Ok(Some(row.cells.into()));
                    }
                }
                Ok(header.take())
            }))
        }
    })
}
