//! Streams a file to a guest through the host's own readers, so that it sees what training will.

use recipec_data::text::{Lines, Records, TextInput, TextSettings};
use recipec_plan::{Code, Problem, Result};
use recipec_sandbox::GuestRecords;
use serde::Deserialize;
use serde_json::Value;

use crate::table_stream::TableStream;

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

/// `files` are one file, or the tables of a folder.
pub(crate) fn open(
    files: Vec<TextInput<'static>>,
    options: &str,
    usual: TextSettings,
) -> Result<Box<dyn GuestRecords>> {
    let Options { encoding, format } = serde_json::from_str(options).map_err(|error| {
        Problem::error(Code::InvalidValue, format!("bad options for reading records: {error}"))
    })?;
    let settings = encoding.map_or(Ok(usual), |label| usual.with_encoding(&label))?;
    let only = || match &files[..] {
        [file] => file.open(settings, |_| {}),
        _ => Err(Problem::error(Code::InvalidValue, "only `csv` reads a whole folder").into()),
    };
    Ok(match format {
        Format::Json => {
            let mut records = Records::new(only()?)?;
            Box::new(Stream(move || {
                Ok(records
                    .next_record()?
                    .map(|record| record.parse())
                    .transpose()?
                    .map(Value::from))
            }))
        }
        Format::Lines => {
            let mut lines = Lines::new(only()?)?;
            Box::new(Stream(move || Ok(lines.next_line()?.map(Value::from))))
        }
        Format::Csv => {
            let mut rows = TableStream::open(files, settings)?;
            Box::new(Stream(move || Ok(rows.next()?.map(Value::from))))
        }
    })
}
