//! Megatron's indexed format, for users' files and the token cache alike.
//!
//! `PREFIX.bin` is bare tokens. `PREFIX.idx` is a 34-byte header, then for each sequence its
//! length (i32), for each its byte offset (i64), and the sequence that starts each document (i64).

use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use rayon::prelude::*;
use recipec_plan::wording::grouped;
use recipec_plan::{Code, Problem, Problems, Result};

use crate::Reading;
use crate::digest::cache_key;
use crate::files;
use crate::progress::Task;

pub(super) const MAGIC: &[u8] = b"MMIDIDX\0\0";
const HEADER_BYTES: usize = 34;
pub(super) const I32: u8 = 4;
pub(super) const U16: u8 = 8;

/// The `.bin` and `.idx` paths. A prefix may itself hold dots.
pub(crate) fn pair_of(prefix: &Path) -> [PathBuf; 2] {
    ["bin", "idx"].map(|ending| prefix.with_added_extension(ending))
}

pub(crate) struct TokenFile {
    prefix: PathBuf,
    bin: Mmap,
    idx: Mmap,
    dtype: u8,
    token_bytes: usize,
    sequences: usize,
    documents: usize,
}

impl TokenFile {
    /// Checks the whole index, so that no later read can go out of bounds.
    pub fn open(prefix: &Path) -> Result<Self> {
        let [bin_path, idx_path] = pair_of(prefix);
        let damaged = |path: &Path, message: String| -> Problems {
            let hint = "copy both files again, or remake them with Megatron's preprocess_data.py";
            Problem::error(Code::BadTokenFile, message).at(path.display()).hint(hint).into()
        };
        let (bin, idx) = (files::map(&bin_path)?, files::map(&idx_path)?);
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
        let (sequences, documents) = (sequences as usize, boundaries as usize - 1);
        let file =
            Self { prefix: prefix.into(), bin, idx, dtype, token_bytes, sequences, documents };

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
        if end != file.bin.len() as u64 {
            let (found, end) = (grouped(file.bin.len() as u64), grouped(end));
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
        (self.bin.len() / self.token_bytes) as u64
    }

    /// The token at which a document starts. The one after the last starts at the end.
    pub fn document_start(&self, document: u64) -> u64 {
        match self.first_sequence(document as usize) as usize {
            sequence if sequence == self.sequences => self.tokens(),
            sequence => self.offset(sequence) / self.token_bytes as u64,
        }
    }

    pub fn ids(&self, tokens: Range<u64>) -> impl Iterator<Item = i64> {
        let bytes =
            tokens.start as usize * self.token_bytes..tokens.end as usize * self.token_bytes;
        self.bin[bytes].chunks_exact(self.token_bytes).map(|bytes| match (self.dtype, bytes) {
            (U16, &[a, b]) => u16::from_le_bytes([a, b]).into(),
            (_, &[a, b]) => i16::from_le_bytes([a, b]).into(),
            (_, &[a, b, c, d]) => i32::from_le_bytes([a, b, c, d]).into(),
            (1, &[a]) => a.into(),
            (_, &[a]) => a.cast_signed().into(),
            _ => word(bytes, 0).cast_signed(),
        })
    }

    /// The ids of one document, once they have been checked.
    pub fn document(&self, number: u64) -> impl Iterator<Item = u32> {
        self.ids(self.document_start(number)..self.document_start(number + 1)).map(|id| id as u32)
    }

    pub fn document_len(&self, number: u64) -> u64 {
        self.document_start(number + 1) - self.document_start(number)
    }

    /// Refuses a file that the plan's tokenizer cannot have made. `identity` names its content.
    pub(crate) fn check_ids(&self, identity: &str, reading: &Reading) -> Result<()> {
        let (lowest, highest): (i64, i64) = reading.cache.entry(
            "id-ranges",
            &cache_key(identity),
            |entry| files::write_value(&entry.join("range.json"), &self.id_range(reading)),
            |entry| files::read_value(&entry.join("range.json")),
        )?;
        let size = reading.codec.spec().vocab_size as i64;
        let bits = 8 * self.token_bytes as u32 - u32::from(self.dtype != 1 && self.dtype != U16);
        let message = if lowest < 0 || highest >= size {
            let id = if lowest < 0 { lowest } else { highest };
            format!("the file holds the id {id}, and the tokenizer's ids end at {}", size - 1)
        } else if i128::from(size) > 1 << bits {
            format!("the file's {bits}-bit ids cannot hold the tokenizer's {size} ids")
        } else {
            return Ok(());
        };
        Err(Problem::error(Code::TokenOutOfRange, message)
            .at(self.prefix.display())
            .hint("bind the tokenizer that made the file: `--input tokenizer=PATH`")
            .into())
    }

    fn id_range(&self, reading: &Reading) -> (i64, i64) {
        const CHUNK: u64 = 1 << 20;
        let name = format!("checking {}", files::name_of(&self.prefix));
        let task = Task::begin(reading.progress, &name, self.bin.len() as u64);
        let widen = |a: (i64, i64), b: (i64, i64)| (a.0.min(b.0), a.1.max(b.1));
        let chunk_range = |chunk: u64| {
            task.advance(CHUNK * self.token_bytes as u64);
            let ids = self.ids(chunk * CHUNK..self.tokens().min((chunk + 1) * CHUNK));
            ids.map(|id| (id, id)).fold((0, 0), widen)
        };
        (0..self.tokens().div_ceil(CHUNK)).into_par_iter().map(chunk_range).reduce(|| (0, 0), widen)
    }
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| bytes[offset + index]))
}
