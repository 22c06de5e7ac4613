//! Safetensors files, read and written a tensor at a time.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::safetensors::Load;
use candle_core::{DType, Device, Tensor};
use recipec_data::files::IoContext;
use recipec_data::inputs::Folder;
use recipec_plan::{Code, Problem, Problems, Result};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, View};
use serde_json::{Map, json};

const LENGTH_BYTES: usize = 8;
/// Writing copies them, and a whole embedding would raise the peak of memory.
const NUMBERS_AT_ONCE: usize = 1 << 18;
const MAX_HEADER_BYTES: u64 = 100 << 20;

/// Writes f32 tensors that come one at a time, in the order of `shapes`. Equal tensors give equal
/// bytes. The crate's own writer would need them all at once, and would make the file private to
/// its owner, which suits no shared run folder.
pub fn write(
    path: &Path,
    shapes: &[(String, Vec<usize>)],
    tensors: impl Iterator<Item = Result<Tensor>>,
) -> Result<()> {
    let mut header = Map::from_iter([("__metadata__".to_owned(), json!({ "format": "pt" }))]);
    let mut end = 0;
    for (name, shape) in shapes {
        let offsets = [end, end + shape.iter().product::<usize>() * size_of::<f32>()];
        let entry = json!({ "dtype": Dtype::F32, "shape": shape, "data_offsets": offsets });
        header.insert(name.clone(), entry);
        end = offsets[1];
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    let mut file = BufWriter::new(File::create(path).or_cannot("write", path)?);
    let length = (header.len() as u64).to_le_bytes();
    file.write_all(&[&length[..], &header].concat()).or_cannot("write", path)?;
    for tensor in tensors {
        let numbers = tensor?.flatten_all().map_err(|error| damaged(path, error))?;
        for start in (0..numbers.elem_count()).step_by(NUMBERS_AT_ONCE) {
            let piece = numbers.narrow(0, start, NUMBERS_AT_ONCE.min(numbers.elem_count() - start));
            file.write_all(&piece.map_err(|error| damaged(path, error))?.data())
                .or_cannot("write", path)?;
        }
    }
    file.flush().or_cannot("write", path)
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

    /// The tensor in f32, if it has the shape that the plan implies.
    pub fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let info = self.metadata.info(name).filter(|info| info.shape == shape);
        let info = info
            .ok_or_else(|| damaged(&self.path, format!("it has no `{name}` of shape {shape:?}")))?;
        self.load_part(info, 0, shape)
    }

    /// Some rows of a tensor whose numbers make a matrix of this shape.
    pub(crate) fn load_rows(
        &self,
        name: &str,
        [count, width]: [usize; 2],
        rows: Range<usize>,
    ) -> Result<Tensor> {
        let fits = |info: &&TensorInfo| {
            info.shape.last() == Some(&width)
                && info.shape.iter().product::<usize>() == count * width
        };
        let info = self.metadata.info(name).filter(fits);
        let info = info.ok_or_else(|| {
            damaged(&self.path, format!("it has no `{name}` of {count} by {width}"))
        })?;
        self.load_part(info, rows.start * width, &[rows.len(), width])
    }

    fn load_part(&self, info: &TensorInfo, first: usize, shape: &[usize]) -> Result<Tensor> {
        let read =
            |offset, length| read_at(&self.file, &self.path, self.data_start + offset, length);
        load_part(&self.path, info, first, shape, read)
    }
}

/// In f32, the numbers of a tensor from `first` on. `read` takes an offset in the data and a length.
fn load_part(
    path: &Path,
    info: &TensorInfo,
    first: usize,
    shape: &[usize],
    read: impl Fn(u64, u64) -> Result<Vec<u8>>,
) -> Result<Tensor> {
    let bytes = |numbers: usize| (numbers * info.dtype.bitsize() / 8) as u64;
    let data = read(info.data_offsets.0 as u64 + bytes(first), bytes(shape.iter().product()))?;
    let load = || {
        TensorView::new(info.dtype, shape.to_vec(), &data)?.load(&Device::Cpu)?.to_dtype(DType::F32)
    };
    load().map_err(|error| damaged(path, error))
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

/// The name and shape of each tensor, from the file's header alone.
pub(crate) fn read_shapes(folder: &Folder, file: &str) -> Result<Vec<(String, Vec<usize>)>> {
    let read = |offset, length| folder.read_at(file, offset, length);
    let (_, metadata) = read_header(&folder.describe(file), folder.size(file)?, read)?;
    let tensors = metadata.tensors();
    // Whole numbers are buffers of positions, or quantized weights: no description asks for them.
    let shape = |info: &TensorInfo| match info.dtype {
        Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16 => info.shape.clone(),
        _ => Vec::new(),
    };
    Ok(tensors.into_iter().map(|(name, info)| (name, shape(info))).collect())
}

/// Some rows of a matrix, without reading the others.
pub(crate) fn read_rows(
    folder: &Folder,
    file: &str,
    name: &str,
    ranges: &[Range<usize>],
) -> Result<Vec<Tensor>> {
    let (path, read) =
        (folder.describe(file), |offset, length| folder.read_at(file, offset, length));
    let (data_start, metadata) = read_header(&path, folder.size(file)?, read)?;
    let load = |rows: &Range<usize>| match metadata.info(name).map(|info| (info, &info.shape[..])) {
        Some((info, &[count, width])) if rows.end <= count => {
            load_part(&path, info, rows.start * width, &[rows.len(), width], |offset, length| {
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
