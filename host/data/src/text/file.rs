//! Opens a text file as UTF-8, whatever its compression, encoding and byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use recipec_plan::schema::Data;
use recipec_plan::{Code, Problem, Result, file_ending};
use serde_json::{Map, Value};

use super::decoding::{Decoded, decompressed, encoding_named, undecodable};
use super::parquet::ParquetLines;
use recipec_store::files::IoContext;

/// How much of a file's start is looked at to tell its layout.
const HEAD_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// One long text.
    Plain,
    /// JSON Lines, a JSON array of records, or Parquet.
    Records,
    /// CSV, with any delimiter.
    Table,
}

impl Layout {
    /// The layout that a file name's ending implies.
    pub fn of_name(name: &str) -> Option<Self> {
        match &*file_ending(name) {
            "txt" | "text" | "md" => Some(Self::Plain),
            "jsonl" | "json" | "ndjson" | "parquet" => Some(Self::Records),
            "csv" | "tsv" => Some(Self::Table),
            _ => None,
        }
    }
}

/// What a plan says of how its files are read.
#[derive(Clone, Copy, Debug)]
pub struct TextSettings {
    encoding: &'static Encoding,
    pub(super) delimiter: Option<u8>,
    pub(crate) has_first_rules: bool,
}

impl TextSettings {
    pub fn new(encoding: &str, delimiter: Option<&str>) -> Result<Self> {
        let byte = |text: &str| match text.as_bytes() {
            b"\\t" | b"tab" => Ok(b'\t'),
            &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
            _ => Err(Problem::error(Code::InvalidValue, format!("`{text}` is no delimiter"))
                .at("data.delimiter")
                .hint("give one ASCII character, such as `;`, or `tab`")),
        };
        let encoding = encoding_named(encoding)?;
        let delimiter = delimiter.map(byte).transpose()?;
        Ok(Self { encoding, delimiter, has_first_rules: false })
    }

    pub(crate) fn of(data: &Data) -> Result<Self> {
        let settings = Self::new(&data.encoding, data.delimiter.as_deref())?;
        Ok(Self { has_first_rules: data.has_first_rules(), ..settings })
    }

    pub fn with_encoding(self, label: &str) -> Result<Self> {
        Ok(Self { encoding: encoding_named(label)?, ..self })
    }

    pub(super) fn in_utf8(self) -> Self {
        Self { encoding: UTF_8, ..self }
    }
}

pub struct TextFile<'a> {
    pub(crate) path: PathBuf,
    /// Within its source.
    pub(crate) name: String,
    /// Holds UTF-8 if the file was in its stated encoding. Its readers check that.
    pub(crate) reader: Box<dyn BufRead + Send + 'a>,
    pub(crate) layout: Layout,
    pub(super) settings: TextSettings,
    /// Whether the first line is a JSON object, whatever the name says.
    pub(crate) starts_with_record: bool,
}

impl<'a> TextFile<'a> {
    /// `name` decides the layout where its ending is a known one. `advance` is told of the bytes
    /// read from disk.
    pub fn open(
        path: &Path,
        name: &str,
        settings: TextSettings,
        advance: impl Fn(u64) + Send + 'a,
    ) -> Result<Self> {
        let file = File::open(path).or_cannot("read", path)?;
        if ParquetLines::is_for(&file, name) {
            let lines = ParquetLines::open(file, name, advance)
                .or_cannot("read this Parquet file", path)?;
            let file = Self::from_reader(lines, path, name, settings.in_utf8())?;
            return Ok(Self { layout: Layout::Records, starts_with_record: true, ..file });
        }
        Self::from_reader(Counted(file, advance), path, name, settings)
    }

    pub(crate) fn from_reader(
        raw: impl Read + Send + 'a,
        path: &Path,
        name: &str,
        settings: TextSettings,
    ) -> Result<Self> {
        let plain = decompressed(raw).or_cannot("read", path)?;
        let mut reader = Decoded::new(plain, settings.encoding, settings.has_first_rules);
        let mut head = Vec::new();
        reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head).or_cannot("read", path)?;
        if head.iter().take(1024).any(|&byte| byte == 0) || head.starts_with(b"PAR1") {
            let message = "this is a binary file, not text, or UTF-16 without a byte-order mark";
            let hint = "save it as Parquet, or as text, JSON Lines or CSV, which may be gzipped; for \
                        UTF-16, use `--set data.encoding=utf-16le`; `recipec recipes` says what each \
                        input takes";
            return Err(Problem::error(Code::UnsupportedInput, message)
                .at(path.display())
                .hint(hint)
                .into());
        }
        let start = head.trim_ascii_start();
        let after_bracket = start.strip_prefix(b"[").unwrap_or(start);
        let mut values =
            serde_json::Deserializer::from_slice(after_bracket).into_iter::<Map<String, Value>>();
        let starts_with_record = values.next().is_some_and(|value| value.is_ok());
        let guess = if starts_with_record { Layout::Records } else { Layout::Plain };
        let reader = Box::new(BufReader::with_capacity(1 << 16, Cursor::new(head).chain(reader)));
        let layout = Layout::of_name(name).unwrap_or(guess);
        Ok(Self {
            path: path.to_owned(),
            name: name.to_owned(),
            reader,
            layout,
            settings,
            starts_with_record,
        })
    }

    /// Passes the text on in pieces of about `size` bytes, with Unix line ends.
    pub(crate) fn for_each_piece(
        mut self,
        size: usize,
        mut take: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let (mut pending, mut line) = (Vec::new(), 1);
        loop {
            let read = self.reader.by_ref().take(size as u64).read_to_end(&mut pending);
            let at_end = read.or_cannot("read", &self.path)? == 0;
            let chunk = pending.utf8_chunks().next();
            let valid = chunk.as_ref().map_or("", |chunk| chunk.valid());
            // What is held back may be half of a character, or half of a line end.
            let text = if at_end { valid } else { valid.strip_suffix('\r').unwrap_or(valid) };
            line += text.matches('\n').count() as u64;
            if pending.len() - valid.len() > if at_end { 0 } else { 3 } {
                return Err(undecodable(self.path.display(), line).into());
            }
            take(&text.replace("\r\n", "\n").replace('\r', "\n"))?;
            if at_end {
                return Ok(());
            }
            pending.drain(..text.len());
        }
    }
}

struct Counted<R, F>(R, F);

impl<R: Read, F: Fn(u64)> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| (self.1)(count as u64))
    }
}
