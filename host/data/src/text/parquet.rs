//! A Parquet file as JSON Lines, so that every reader of records reads it. A line is a row.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use base64::Engine;
use chrono::DateTime;
use parquet::basic::{LogicalType, TimeUnit};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use percent_encoding::percent_decode_str;
use recipec_plan::file_ending;
use serde_json::Value;

/// Each may hold a picture.
const ROWS_AT_ONCE: usize = 64;
/// What pandas calls its row numbers.
const PANDAS_INDEX: &str = "__index_level_";

pub(super) struct ParquetLines<Advance> {
    rows: RowIter<'static>,
    /// The columns of times in nanoseconds, which the library gives as plain numbers.
    nanoseconds: Vec<String>,
    partitions: Vec<(String, Value)>,
    line: Cursor<Vec<u8>>,
    bytes_per_row: u64,
    advance: Advance,
}

/// The library panics on some damaged files, and on types that it lacks.
fn guarded<T>(read: impl FnOnce() -> parquet::errors::Result<T>) -> io::Result<T> {
    let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(result) => result.map_err(|error| invalid(error.to_string())),
        Err(_) => Err(invalid("a Parquet column is damaged, or of an unknown type".to_owned())),
    }
}

impl ParquetLines<()> {
    pub fn is_for(file: &File, name: &str) -> bool {
        let is_marked = |offset| {
            let mut mark = [0; 4];
            file.read_exact_at(&mut mark, offset).is_ok() && &mark == b"PAR1"
        };
        let end = file.metadata().map_or(0, |file| file.len().saturating_sub(4));
        file_ending(name) == "parquet" || (is_marked(0) && is_marked(end))
    }
}

impl<Advance: Fn(u64)> ParquetLines<Advance> {
    pub fn open(file: File, name: &str, advance: Advance) -> io::Result<Self> {
        let bytes = file.metadata()?.len();
        guarded(|| {
            let reader = SerializedFileReader::new(file)?;
            let about = reader.metadata().file_metadata();
            let in_nanoseconds = about.schema_descr().columns().iter().filter(|column| {
                matches!(column.logical_type_ref(), Some(LogicalType::Timestamp(time)) if time.unit == TimeUnit::NANOS)
            });
            Ok(Self {
                nanoseconds: in_nanoseconds.map(|column| column.path().string()).collect(),
                bytes_per_row: bytes / about.num_rows().max(1) as u64,
                rows: reader.into_iter().with_batch_size(ROWS_AT_ONCE),
                partitions: partitions(name),
                line: Cursor::default(),
                advance,
            })
        })
    }

    fn next_line(&mut self) -> io::Result<Vec<u8>> {
        let line = guarded(|| {
            let row = self.rows.next().transpose()?;
            Ok(row.map(|row| {
                let mut record = object(&row, &self.nanoseconds);
                for (column, value) in &self.partitions {
                    if record.get(column).is_none() {
                        record[column] = value.clone();
                    }
                }
                format!("{record}\n")
            }))
        })?;
        (self.advance)(self.bytes_per_row);
        Ok(line.unwrap_or_default().into_bytes())
    }
}

impl<Advance: Fn(u64)> Read for ParquetLines<Advance> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.position() == self.line.get_ref().len() as u64 {
            self.line = Cursor::new(self.next_line()?);
        }
        self.line.read(buffer)
    }
}

/// The columns that a partitioned data set keeps in its folders' names: `year=2023/part-0.parquet`.
fn partitions(name: &str) -> Vec<(String, Value)> {
    let folders = name.rsplit_once('/').map_or("", |(folders, _)| folders).split('/');
    let column = |(key, value): (&str, &str)| {
        let text = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        (text(key), (value != "__HIVE_DEFAULT_PARTITION__").then(|| text(value)).into())
    };
    folders.filter_map(|folder| folder.split_once('=')).map(column).collect()
}

fn object(row: &Row, nanoseconds: &[String]) -> Value {
    let entry = |(name, field): (&String, &Field)| match field {
        Field::Long(count) if nanoseconds.contains(name) => {
            (name.clone(), time(Some(DateTime::from_timestamp_nanos(*count))))
        }
        _ => (name.clone(), value(field)),
    };
    row.get_column_iter().filter(|(name, _)| !name.starts_with(PANDAS_INDEX)).map(entry).collect()
}

fn time(time: Option<DateTime<chrono::Utc>>) -> Value {
    time.map(|time| time.naive_utc().to_string()).into()
}

fn value(field: &Field) -> Value {
    match field {
        Field::Group(row) => object(row, &[]),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        // Widening 0.1 would give 0.10000000149.
        Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
        Field::TimestampMillis(count) => time(DateTime::from_timestamp_millis(*count)),
        Field::TimestampMicros(count) => time(DateTime::from_timestamp_micros(*count)),
        // Older writers do not mark text as such.
        Field::Bytes(bytes) => match std::str::from_utf8(bytes.data()) {
            Ok(text) if !text.contains('\0') => text.into(),
            _ => format!("data:;base64,{}", base64::prelude::BASE64_STANDARD.encode(bytes.data()))
                .into(),
        },
        other => other.to_json_value(),
    }
}
