//! Writes Megatron's indexed format.

use recipec_store::inputs::pair_of;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use super::indexed::{I32, MAGIC, U16};
use recipec_store::files;

/// Writes a pair in constant memory: the index's three columns wait in temporary files.
pub(crate) struct TokenWriter {
    idx_path: PathBuf,
    bin: BufWriter<File>,
    lengths: BufWriter<File>,
    offsets: BufWriter<File>,
    boundaries: BufWriter<File>,
    dtype: u8,
    bytes: u64,
    sequences: u64,
    documents: u64,
}

impl TokenWriter {
    pub fn create(prefix: &Path, vocab_size: usize) -> io::Result<Self> {
        let [bin_path, idx_path] = pair_of(prefix);
        let column = || tempfile::tempfile_in(files::parent(prefix)).map(BufWriter::new);
        let mut boundaries = column()?;
        boundaries.write_all(&0_u64.to_le_bytes())?;
        Ok(Self {
            idx_path,
            bin: BufWriter::new(File::create(bin_path)?),
            lengths: column()?,
            offsets: column()?,
            boundaries,
            dtype: if vocab_size <= 1 << 16 { U16 } else { I32 },
            bytes: 0,
            sequences: 0,
            documents: 0,
        })
    }

    pub fn push_sequence(&mut self, ids: &[u32]) -> io::Result<()> {
        let width = if self.dtype == U16 { 2 } else { 4 };
        ids.iter().try_for_each(|id| self.bin.write_all(&id.to_le_bytes()[..width]))?;
        self.lengths.write_all(&(ids.len() as u32).to_le_bytes())?;
        self.offsets.write_all(&self.bytes.to_le_bytes())?;
        self.bytes += (ids.len() * width) as u64;
        self.sequences += 1;
        Ok(())
    }

    pub fn push_document(&mut self, ids: &[u32]) -> io::Result<()> {
        self.push_sequence(ids).and_then(|()| self.end_document())
    }

    pub fn end_document(&mut self) -> io::Result<()> {
        self.documents += 1;
        self.boundaries.write_all(&self.sequences.to_le_bytes())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.bin.flush()?;
        let mut idx = File::create(&self.idx_path)?;
        let [version, sequences, boundaries] =
            [1, self.sequences, self.documents + 1].map(u64::to_le_bytes);
        idx.write_all(&[MAGIC, &version, &[self.dtype], &sequences, &boundaries].concat())?;
        for column in [self.lengths, self.offsets, self.boundaries] {
            let mut column = column.into_inner()?;
            column.rewind()?;
            io::copy(&mut column, &mut idx)?;
        }
        Ok(())
    }
}
