//! Opens a text file as UTF-8, whatever its compression, encoding and byte-order mark.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use recipec_plan::{Code, Problem, Result, file_ending};
use serde_json::{Map, Value};

use super::parquet::ParquetLines;
use crate::files::IoContext;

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

    /// Tells which of a folder's files are its data. Data sets in Parquet come with a README and
    /// JSON about them, and others with tables about them.
    pub(crate) fn chooser(
        names: &[String],
        usual: &'static [Self],
    ) -> impl Fn(&str) -> bool + use<> {
        let is_parquet = |name: &str| file_ending(name) == "parquet";
        let is_usual =
            move |name: &str| Self::of_name(name).is_some_and(|layout| usual.contains(&layout));
        let has_parquet = names.iter().any(|name| is_parquet(name));
        let has_usual = names.iter().any(|name| is_usual(name) || file_ending(name) == "bin");
        move |name| match (has_parquet, has_usual) {
            (true, _) => is_parquet(name),
            (_, true) => is_usual(name),
            _ => Self::of_name(name) == Some(Self::Table),
        }
    }
}

pub struct TextFile<'a> {
    pub(crate) path: PathBuf,
    /// Within its source.
    pub(crate) name: String,
    /// Holds UTF-8 if the file was in its stated encoding. Its readers check that.
    pub(crate) reader: Box<dyn BufRead + Send + 'a>,
    pub(crate) layout: Layout,
    /// Whether the first line is a JSON object, whatever the name says.
    pub(crate) starts_with_record: bool,
}

impl<'a> TextFile<'a> {
    /// `name` decides the layout where its ending is a known one. `advance` is told of the bytes
    /// read from disk.
    pub fn open(
        path: &Path,
        name: &str,
        encoding: &'static Encoding,
        advance: impl Fn(u64) + Send + 'a,
    ) -> Result<Self> {
        let file = File::open(path).or_cannot("read", path)?;
        if ParquetLines::is_for(&file, name) {
            let lines =
                ParquetLines::open(file, advance).or_cannot("read this Parquet file", path)?;
            let file = Self::from_reader(lines, path, name, UTF_8)?;
            return Ok(Self { layout: Layout::Records, starts_with_record: true, ..file });
        }
        Self::from_reader(Counted(file, advance), path, name, encoding)
    }

    pub(crate) fn from_reader(
        raw: impl Read + Send + 'a,
        path: &Path,
        name: &str,
        encoding: &'static Encoding,
    ) -> Result<Self> {
        let mut reader = transcoded(raw, encoding).or_cannot("read", path)?;
        let mut head = Vec::new();
        reader.by_ref().take(HEAD_BYTES).read_to_end(&mut head).or_cannot("read", path)?;
        if head.iter().take(1024).any(|&byte| byte == 0) || head.starts_with(b"PAR1") {
            return Err(Problem::error(Code::UnsupportedInput, "this is a binary file, not text")
                .at(path.display())
                .hint(
                    "save it as Parquet, or as text, JSON Lines or CSV, which may be gzipped; `recipec recipes` says what each input takes",
                )
                .into());
        }
        // A decoder replaces what it cannot read, so its mark shows that the encoding is wrong.
        if encoding != UTF_8 && head.windows(3).any(|bytes| bytes == "\u{fffd}".as_bytes()) {
            let problem = Problem::error(
                Code::BadEncoding,
                format!("this file is not valid {}", encoding.name()),
            );
            return Err(problem
                .at(path.display())
                .hint("correct `data.encoding`, or save the file as UTF-8")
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
                return Err(not_utf8(self.path.display(), line).into());
            }
            take(&text.replace("\r\n", "\n").replace('\r', "\n"))?;
            if at_end {
                return Ok(());
            }
            pending.drain(..text.len());
        }
    }
}

pub(crate) fn not_utf8(file: impl Display, line: u64) -> Problem {
    Problem::error(Code::BadEncoding, "this line is not valid UTF-8")
        .at(format!("{file}:{line}"))
        .hint("save the file as UTF-8, or name its encoding: `--set data.encoding=windows-1252`")
}

pub fn encoding_named(label: &str) -> Result<&'static Encoding> {
    // Python's names, such as `latin-1` and `utf_8`, differ in their hyphens.
    let spellings = [label.to_owned(), label.replace('_', "-"), label.replace(['-', '_'], "")];
    let known = |label: &String| {
        Encoding::for_label_no_replacement(label.trim_end_matches("-sig").as_bytes())
    };
    spellings.iter().find_map(known).ok_or_else(|| {
        Problem::error(Code::InvalidValue, format!("`{label}` is not a known encoding"))
            .at("data.encoding")
            .hint("use a name such as utf-8, windows-1252, latin1, shift_jis or gbk")
            .into()
    })
}

/// A small file's text, if it is UTF-8 or has a byte-order mark.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, had_errors) = UTF_8.decode(bytes);
    (!had_errors).then(|| text.into_owned())
}

fn transcoded<'a>(
    raw: impl Read + Send + 'a,
    encoding: &'static Encoding,
) -> io::Result<Box<dyn Read + Send + 'a>> {
    let mut raw = BufReader::new(raw);
    let mut plain: Box<dyn BufRead + Send> = match raw.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(raw))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(BufReader::new(zstd::Decoder::with_buffer(raw)?)),
        _ => Box::new(raw),
    };
    let encoding = match plain.fill_buf()? {
        head if Encoding::for_bom(head).is_some() => None,
        [1..=127, 0, 1..=127, 0, 1..=127, 0, ..] => Some(UTF_16LE),
        [0, 1..=127, 0, 1..=127, 0, 1..=127, ..] => Some(UTF_16BE),
        // UTF-8 passes through unrepaired, so that a bad byte is reported, not replaced.
        _ => Some(encoding).filter(|&encoding| encoding != UTF_8),
    };
    let mut builder = DecodeReaderBytesBuilder::new();
    Ok(Box::new(builder.encoding(encoding).utf8_passthru(true).strip_bom(true).build(plain)))
}

struct Counted<R, F>(R, F);

impl<R: Read, F: Fn(u64)> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| (self.1)(count as u64))
    }
}
