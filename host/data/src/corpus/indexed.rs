//! Megatron's indexed format, for users' files and the token cache alike.
//!
//! `PREFIX.bin` is bare tokens. `PREFIX.idx` is a 34-byte header, then for each sequence its
//! length (i32), for each its byte offset (i64), and the sequence that starts each document (i64).

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem, Problems, Result};

use recipec_store::files;
use recipec_store::inputs::Watch;
use recipec_store::inputs::pair_of;

pub(super) const MAGIC: &[u8] = b"MMIDIDX\0\0";
const HEADER_BYTES: usize = 34;
pub(super) const I32: u8 = 4;
pub(super) const U16: u8 = 8;

/// The tokens themselves.
pub(super) enum Bin {
    Cached(Mmap),
    /// A user's file, which may change at any time.
    Watched {
        watch: Arc<Watch>,
        name: String,
        len: u64,
    },
}

impl Bin {
    fn len(&self) -> u64 {
        match self {
            Self::Cached(map) => map.len() as u64,
            Self::Watched { len, .. } => *len,
        }
    }

    fn bytes(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>> {
        match self {
            _ if range.is_empty() => Ok(Cow::default()),
            Self::Cached(map) => Ok(map[range].into()),
            Self::Watched { watch, name, .. } => {
                watch.read_at(name, range.start as u64, range.len()).map(Cow::from)
            }
        }
    }
}

pub(crate) struct TokenFile {
    bin: Bin,
    idx: Mmap,
    dtype: u8,
    token_bytes: usize,
    sequences: usize,
    documents: usize,
}

impl TokenFile {
    /// A pair in the cache.
    pub fn open(prefix: &Path) -> Result<Self> {
        let [bin, idx] = pair_of(prefix).map(|half| files::map(&half));
        Self::new(prefix, Bin::Cached(bin?), idx?)
    }

    /// Checks the whole index, so that no later read can go out of bounds.
    pub(super) fn new(prefix: &Path, bin: Bin, idx: Mmap) -> Result<Self> {
        let [bin_path, idx_path] = pair_of(prefix);
        let damaged = |path: &Path, message: String| -> Problems {
            let hint = "copy both files again, or remake them with Megatron's preprocess_data.py";
            Problem::error(Code::BadTokenFile, message).at(path.display()).hint(hint).into()
        };
        if idx.len() < HEADER_BYTES || !idx.starts_with(MAGIC) || word(&idx, 9) != 1 {
            return Err(damaged(
                &idx_path,
                "this is not a Megatron index (MMIDIDX, version 1)".into(),
            ));
        }
        let dtype = idx[17];
        let token_bytes = match dtype {
            1 | 2 => 1,
            3 | U16 => 2,
            I32 => 4,
            5 => 8,
            _ => {
                return Err(damaged(
                    &idx_path,
                    format!("its data type, {dtype}, is not an integer"),
                ));
            }
        };
        let (sequences, boundaries) = (word(&idx, 18), word(&idx, 26));
        let needed = HEADER_BYTES as u128 + 12 * u128::from(sequences) + 8 * u128::from(boundaries);
        if (idx.len() as u128) < needed || boundaries == 0 {
            let message = format!("it has {} bytes, and its header implies {needed}", idx.len());
            return Err(damaged(&idx_path, message));
        }
        let sequences = sequences as usize;
        let documents = boundaries as usize - 1;
        let file = Self { bin, idx, dtype, token_bytes, sequences, documents };

        let mut end = 0_u64;
        for (sequence, length) in
            file.idx[HEADER_BYTES..].as_chunks().0[..sequences].iter().enumerate()
        {
            let length = u64::try_from(i32::from_le_bytes(*length));
            let (Ok(length), true) = (length, file.offset(sequence) == end) else {
                return Err(damaged(
                    &idx_path,
                    format!("sequence {sequence} does not follow the one before"),
                ));
            };
            end = end.saturating_add(length * token_bytes as u64);
        }
        if end != file.bin.len() {
            let (found, end) = (grouped(file.bin.len()), grouped(end));
            return Err(damaged(
                &bin_path,
                format!("it has {found} bytes, and its index describes {end}"),
            ));
        }
        let in_order = (0..=documents).map(|document| file.first_sequence(document)).is_sorted();
        if !in_order
            || file.first_sequence(0) != 0
            || file.first_sequence(documents) != sequences as u64
        {
            return Err(damaged(
                &idx_path,
                "its documents do not cover its sequences in order".into(),
            ));
        }
        Ok(file)
    }

    fn offset(&self, sequence: usize) -> u64 {
        word(&self.idx, HEADER_BYTES + 4 * self.sequences + 8 * sequence)
    }

    fn first_sequence(&self, document: usize) -> u64 {
        word(&self.idx, HEADER_BYTES + 12 * self.sequences + 8 * document)
    }

    pub fn documents(&self) -> u64 {
        self.documents as u64
    }

    pub fn tokens(&self) -> u64 {
        self.bin.len() / self.token_bytes as u64
    }

    /// The token at which a document starts. The one after the last starts at the end.
    pub fn document_start(&self, document: u64) -> u64 {
        match self.first_sequence(document as usize) as usize {
            sequence if sequence == self.sequences => self.tokens(),
            sequence => self.offset(sequence) / self.token_bytes as u64,
        }
    }

    /// How many bits a positive id may have.
    pub(super) fn id_bits(&self) -> u32 {
        8 * self.token_bytes as u32 - u32::from(self.dtype != 1 && self.dtype != U16)
    }

    /// The numbers as they are stored.
    pub(super) fn numbers(&self, tokens: Range<u64>) -> Result<Vec<i64>> {
        let [start, end] = [tokens.start, tokens.end].map(|at| at as usize * self.token_bytes);
        let number = |bytes: &[u8]| match (self.dtype, bytes) {
            (U16, &[a, b]) => u16::from_le_bytes([a, b]).into(),
            (_, &[a, b]) => i16::from_le_bytes([a, b]).into(),
            (_, &[a, b, c, d]) => i32::from_le_bytes([a, b, c, d]).into(),
            (1, &[a]) => a.into(),
            (_, &[a]) => a.cast_signed().into(),
            _ => word(bytes, 0).cast_signed(),
        };
        Ok(self.bin.bytes(start..end)?.chunks_exact(self.token_bytes).map(number).collect())
    }

    /// Some ids, once they have been checked.
    pub fn read(&self, tokens: Range<u64>) -> Result<Vec<u32>> {
        Ok(self.numbers(tokens)?.into_iter().map(|id| id as u32).collect())
    }

    pub fn document(&self, number: u64) -> Result<Vec<u32>> {
        self.read(self.document_start(number)..self.document_start(number + 1))
    }

    pub fn document_len(&self, number: u64) -> u64 {
        self.document_start(number + 1) - self.document_start(number)
    }
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| bytes[offset + index]))
}
