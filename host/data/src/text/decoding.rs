//! From a file's bytes to UTF-8.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;
use recipec_plan::{Code, Problem, Result};

/// No UTF-8 has this byte, so the reader that meets it refuses its line.
const MALFORMED: u8 = 0xff;

pub(crate) fn undecodable(file: impl Display, line: u64) -> Problem {
    Problem::error(Code::BadEncoding, "this line is not valid UTF-8, or what `data.encoding` names")
        .at(format!("{file}:{line}"))
        .hint("save the file as UTF-8, or name its encoding: `--set data.encoding=windows-1252`")
}

pub(super) fn encoding_named(label: &str) -> Result<&'static Encoding> {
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

pub(crate) fn decompressed<'a>(
    raw: impl Read + Send + 'a,
) -> io::Result<Box<dyn BufRead + Send + 'a>> {
    let mut raw = BufReader::new(raw);
    Ok(match raw.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(raw))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(BufReader::new(zstd::Decoder::with_buffer(raw)?)),
        _ => Box::new(raw),
    })
}

/// A byte-order mark overrides the encoding.
pub(super) struct Decoded<R> {
    source: R,
    /// Absent at the end.
    decoder: Option<Decoder>,
    /// Whether what is malformed in another encoding than UTF-8 becomes U+FFFD.
    repairs: bool,
    ready: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> Decoded<R> {
    pub fn new(source: R, encoding: &'static Encoding, repairs: bool) -> Self {
        Self { source, decoder: Some(encoding.new_decoder()), repairs, ready: Default::default() }
    }
}

impl<R: BufRead> Read for Decoded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.fill_buf()?.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let bytes = self.source.fill_buf()?;
            let mut text = String::with_capacity(3 * bytes.len() + 16);
            let is_last = bytes.is_empty();
            let (result, read) =
                decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
            self.source.consume(read);
            let mut text = text.into_bytes();
            match result {
                DecoderResult::Malformed(..) if self.repairs && decoder.encoding() != UTF_8 => {
                    text.extend("\u{fffd}".as_bytes())
                }
                DecoderResult::Malformed(..) => text.push(MALFORMED),
                DecoderResult::InputEmpty if is_last => self.decoder = None,
                _ => {}
            }
            self.ready = io::Cursor::new(text);
        }
        self.ready.read(buffer)
    }
}
