//! Safetensors files, read and written a tensor at a time.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use float8::F8E4M3;
use half::{bf16, f16};
use recipec_plan::{Code, Problem, Problems, Result, schema};
use recipec_store::files::IoContext;
use recipec_store::inputs::Folder;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, json};

const LENGTH_BYTES: usize = 8;
const NUMBERS_AT_ONCE: usize = 1 << 18;
const MAX_HEADER_BYTES: u64 = 100 << 20;

/// A tensor of another file, to be copied byte for byte.
pub struct Verbatim<'a> {
    pub name: &'a str,
    pub(crate) file: &'a TensorFile,
    pub(crate) info: &'a TensorInfo,
}

/// A tensor that is to be written.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    dtype: Dtype,
}

impl Entry {
    pub fn of_numbers(name: String, shape: Vec<usize>) -> Self {
        Self { name, shape, dtype: Dtype::F32 }
    }

    /// Its pieces are rounded with [`Piece::rounded`].
    pub fn rounded(self, dtype: schema::Dtype) -> Self {
        let dtype = match dtype {
            schema::Dtype::F32 => Dtype::F32,
            schema::Dtype::Bf16 => Dtype::BF16,
            schema::Dtype::F16 => Dtype::F16,
        };
        Self { dtype, ..self }
    }

    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }

    pub fn of_words(name: String, len: usize) -> Self {
        Self { name, shape: vec![len], dtype: Dtype::U32 }
    }
}

/// Some of one tensor.
pub enum Piece {
    Numbers(Vec<f32>),
    Words(Vec<u32>),
    /// The bits of 16-bit floats.
    Halves(Vec<u16>),
}

impl Piece {
    /// `None` if a number is too large for the type.
    pub fn rounded(numbers: Vec<f32>, dtype: schema::Dtype) -> Option<Self> {
        let round: fn(f32) -> (u16, bool) = match dtype {
            schema::Dtype::F32 => return Some(Self::Numbers(numbers)),
            schema::Dtype::Bf16 => |x| (bf16::from_f32(x).to_bits(), bf16::from_f32(x).is_finite()),
            schema::Dtype::F16 => |x| (f16::from_f32(x).to_bits(), f16::from_f32(x).is_finite()),
        };
        let half = |x: f32| Some(round(x)).filter(|it| it.1 || !x.is_finite()).map(|it| it.0);
        numbers.into_iter().map(half).collect::<Option<_>>().map(Self::Halves)
    }
}

impl Verbatim<'_> {
    pub fn bytes(&self) -> u64 {
        (self.info.data_offsets.1 - self.info.data_offsets.0) as u64
    }
}

/// Writes tensors that come in pieces, in the order of `entries`, and then the `verbatim` ones. Equal
/// tensors give equal bytes. The crate's own writer would need them all at once, and would make the
/// file private to its owner, which suits no shared run folder.
pub fn write(
    path: &Path,
    entries: &[Entry],
    pieces: impl Iterator<Item = Result<Piece>>,
    verbatim: &[Verbatim],
) -> Result<()> {
    let mut header = Map::from_iter([("__metadata__".to_owned(), json!({ "format": "pt" }))]);
    let mut end = 0;
    let own = entries.iter().map(|entry| (&*entry.name, entry.dtype, &entry.shape));
    for (name, dtype, shape) in
        own.chain(verbatim.iter().map(|it| (it.name, it.info.dtype, &it.info.shape)))
    {
        let offsets = [end, end + shape.iter().product::<usize>() * dtype.bitsize() / 8];
        header.insert(
            name.to_owned(),
            json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }),
        );
        end = offsets[1];
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    let mut file = BufWriter::new(File::create(path).or_cannot("write", path)?);
    let length = (header.len() as u64).to_le_bytes();
    file.write_all(&[&length[..], &header].concat()).or_cannot("write", path)?;
    for piece in pieces {
        let written = match piece? {
            Piece::Numbers(numbers) => write_each(&mut file, &numbers, f32::to_le_bytes),
            Piece::Words(words) => write_each(&mut file, &words, u32::to_le_bytes),
            Piece::Halves(halves) => write_each(&mut file, &halves, u16::to_le_bytes),
        };
        written.or_cannot("write", path)?;
    }
    for Verbatim { file: source, info, .. } in verbatim {
        let (start, end) = info.data_offsets;
        for start in (start..end).step_by(NUMBERS_AT_ONCE) {
            let bytes = source.bytes(start as u64, NUMBERS_AT_ONCE.min(end - start) as u64)?;
            file.write_all(&bytes).or_cannot("write", path)?;
        }
    }
    file.flush().or_cannot("write", path)
}

fn write_each<T: Copy, const N: usize>(
    file: &mut impl Write,
    all: &[T],
    bytes_of: impl Fn(T) -> [u8; N],
) -> io::Result<()> {
    all.chunks(NUMBERS_AT_ONCE).try_for_each(|some| {
        file.write_all(Vec::from_iter(some.iter().copied().map(&bytes_of)).as_flattened())
    })
}

/// It is read, not mapped, so that tensors which were loaded do not stay in the process's memory.
pub struct TensorFile {
    path: PathBuf,
    file: File,
    data_start: u64,
    metadata: Metadata,
}

fn read_at(file: &File, path: &Path, offset: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).or_cannot("read", path).map(|()| bytes)
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).or_cannot("read", path)?;
        let size = file.metadata().or_cannot("read", path)?.len();
        let (data_start, metadata) =
            read_header(path, size, |offset, length| read_at(&file, path, offset, length))?;
        Ok(Self { path: path.to_owned(), file, data_start, metadata })
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    pub(crate) fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.metadata.info(name)
    }

    pub(crate) fn headers(&self) -> Vec<Header> {
        headers(&self.metadata)
    }

    fn bytes(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        read_at(&self.file, &self.path, self.data_start + offset, length)
    }

    /// Some bytes of a tensor, which must be within it.
    pub(crate) fn load_bytes(&self, name: &str, bytes: Range<usize>) -> Result<Vec<u8>> {
        let info =
            self.info(name).ok_or_else(|| damaged(&self.path, format!("it has no `{name}`")))?;
        self.bytes((info.data_offsets.0 + bytes.start) as u64, bytes.len() as u64)
    }

    /// The tensor's numbers, if it has the shape that the plan implies.
    pub fn load(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.load_part(name, shape, 0..shape.iter().product())
    }

    pub fn load_words(&self, name: &str, len: usize) -> Result<Vec<u32>> {
        let info = self.info(name).filter(|info| info.dtype == Dtype::U32 && info.shape == [len]);
        info.ok_or_else(|| damaged(&self.path, format!("it has no `{name}` of {len} words")))?;
        Ok(self
            .load_bytes(name, 0..4 * len)?
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_le_bytes)
            .collect())
    }

    pub(crate) fn load_part(
        &self,
        name: &str,
        shape: &[usize],
        numbers: Range<usize>,
    ) -> Result<Vec<f32>> {
        let info = self.metadata.info(name).filter(|info| info.shape == shape);
        let info = info
            .ok_or_else(|| damaged(&self.path, format!("it has no `{name}` of shape {shape:?}")))?;
        let read = |offset, length| self.bytes(offset, length);
        let mut all = Vec::with_capacity(numbers.len());
        for start in numbers.clone().step_by(NUMBERS_AT_ONCE) {
            all.extend(decode(
                &self.path,
                info,
                start..numbers.end.min(start + NUMBERS_AT_ONCE),
                read,
            )?);
        }
        Ok(all)
    }
}

/// Some `numbers` of a tensor. `read` takes an offset in the data and a length.
fn decode(
    path: &Path,
    info: &TensorInfo,
    numbers: Range<usize>,
    read: impl Fn(u64, u64) -> Result<Vec<u8>>,
) -> Result<Vec<f32>> {
    fn each<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().copied().map(convert).collect()
    }
    let size = |numbers: usize| (numbers * info.dtype.bitsize() / 8) as u64;
    let bytes = read(info.data_offsets.0 as u64 + size(numbers.start), size(numbers.len()))?;
    Ok(match info.dtype {
        Dtype::F32 => each(&bytes, f32::from_le_bytes),
        Dtype::F64 => each(&bytes, |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::F16 => each(&bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::BF16 => each(&bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Dtype::F8_E4M3 => each(&bytes, |[bits]| F8E4M3::from_bits(bits).to_f32()),
        Dtype::F8_E8M0 => each(&bytes, |[bits]| power_of_two(bits)),
        other => return Err(damaged(path, format!("a weight is stored as {other}"))),
    })
}

/// Where the data starts, and what it holds. `read` takes an offset and a length.
fn read_header(
    path: &Path,
    size: u64,
    read: impl Fn(u64, u64) -> Result<Vec<u8>>,
) -> Result<(u64, Metadata)> {
    let start = read(0, size.min(LENGTH_BYTES as u64))?;
    let length = start.try_into().map_or(u64::MAX, u64::from_le_bytes);
    if length > MAX_HEADER_BYTES.min(size.saturating_sub(LENGTH_BYTES as u64)) {
        let cause = "it has no safetensors header; a Git LFS pointer needs `git lfs pull`";
        return Err(damaged(path, cause));
    }
    let header = read(LENGTH_BYTES as u64, length)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| damaged(path, error))?;
    let data_start = LENGTH_BYTES as u64 + length;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    if size != expected {
        return Err(damaged(
            path,
            format!("it has {size} bytes, and its header describes {expected}"),
        ));
    }
    Ok((data_start, metadata))
}

/// Of an exponent that is biased by 127.
pub(crate) fn power_of_two(exponent: u8) -> f32 {
    (f32::from(exponent) - 127.0).exp2()
}

/// A tensor's name, shape and type.
pub(crate) type Header = (String, Vec<usize>, Dtype);

fn headers(metadata: &Metadata) -> Vec<Header> {
    metadata
        .tensors()
        .into_iter()
        .map(|(name, info)| (name, info.shape.clone(), info.dtype))
        .collect()
}

/// Without reading the tensors.
pub(crate) fn read_headers(folder: &Folder, file: &str) -> Result<Vec<Header>> {
    let read = |offset, length| folder.read_at(file, offset, length);
    Ok(headers(&read_header(&folder.describe(file), folder.size(file)?, read)?.1))
}

/// Some rows of a matrix, without reading the others.
pub(crate) fn read_rows(
    folder: &Folder,
    file: &str,
    name: &str,
    ranges: &[Range<usize>],
) -> Result<Vec<Vec<f32>>> {
    let (path, read) =
        (folder.describe(file), |offset, length| folder.read_at(file, offset, length));
    let (data_start, metadata) = read_header(&path, folder.size(file)?, read)?;
    let load = |rows: &Range<usize>| match metadata.info(name).map(|info| (info, &info.shape[..])) {
        Some((info, &[count, width])) if rows.end <= count => {
            decode(&path, info, rows.start * width..rows.end * width, |offset, length| {
                read(data_start + offset, length)
            })
        }
        _ => Err(damaged(&path, format!("`{name}` lacks the rows {rows:?}"))),
    };
    ranges.iter().map(load).collect()
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Problems {
    Problem::error(Code::BadCheckpoint, format!("this file is damaged: {cause}"))
        .at(path.display())
        .hint("copy it again, or use another checkpoint")
        .into()
}
