//! Safetensors files, read and written a tensor at a time.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use candle_core::safetensors::Load;
use candle_core::{DType, Device, Tensor};
use memmap2::Mmap;
use recipec_data::files::{self, IoContext};
use recipec_data::inputs::Folder;
use recipec_plan::{Code, Problem, Problems, Result};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors, View};
use serde_json::{Map, json};

const LENGTH_BYTES: usize = 8;

/// Equal tensors give equal bytes. The crate's own writer would make the file private to its
/// owner, which suits no shared run folder.
pub fn write<'a>(path: &Path, tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Result<()> {
    let tensors: Vec<_> = tensors.collect();
    let mut header = Map::from_iter([("__metadata__".to_owned(), json!({ "format": "pt" }))]);
    let mut end = 0;
    for (name, tensor) in &tensors {
        let offsets = [end, end + tensor.data_len()];
        let entry = json!({ "dtype": View::dtype(tensor), "shape": tensor.dims(), "data_offsets": offsets });
        header.insert((*name).to_owned(), entry);
        end = offsets[1];
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    let write = || -> io::Result<()> {
        let mut file = BufWriter::new(File::create(path)?);
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors.iter().try_for_each(|(_, tensor)| file.write_all(&tensor.data()))?;
        file.flush()
    };
    write().or_cannot("write", path)
}

pub struct TensorFile {
    path: PathBuf,
    bytes: Mmap,
    data_start: usize,
    metadata: Metadata,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = files::map(path)?;
        let (header_bytes, metadata) =
            SafeTensors::read_metadata(&bytes).map_err(|error| damaged(path, error))?;
        Ok(Self { path: path.to_owned(), bytes, data_start: LENGTH_BYTES + header_bytes, metadata })
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    /// The tensor in f32, if it has the shape that the plan implies.
    pub fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let info = self.metadata.info(name).filter(|info| info.shape == shape);
        let info = info
            .ok_or_else(|| damaged(&self.path, format!("it has no `{name}` of shape {shape:?}")))?;
        let data = &self.bytes[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        let load = || {
            TensorView::new(info.dtype, info.shape.clone(), data)?
                .load(&Device::Cpu)?
                .to_dtype(DType::F32)
        };
        load().map_err(|error| damaged(&self.path, error))
    }
}

/// The name and shape of each tensor, from the file's header alone.
pub(crate) fn read_shapes(folder: &Folder, file: &str) -> Result<Vec<(String, Vec<usize>)>> {
    const MAX_HEADER_BYTES: u64 = 100 << 20;
    let (size, path) = (folder.size(file)?, folder.describe(file));
    let length = folder
        .read_at(file, 0, LENGTH_BYTES as u64)?
        .try_into()
        .map_or(u64::MAX, u64::from_le_bytes);
    if length > MAX_HEADER_BYTES.min(size) {
        return Err(damaged(
            &path,
            "it has no safetensors header; a Git LFS pointer needs `git lfs pull`",
        ));
    }
    let header = folder.read_at(file, LENGTH_BYTES as u64, length)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| damaged(&path, error))?;
    let expected = (LENGTH_BYTES as u64 + length).saturating_add(metadata.data_len() as u64);
    if size != expected {
        return Err(damaged(
            &path,
            format!("it has {size} bytes, and its header describes {expected}"),
        ));
    }
    let tensors = metadata.tensors();
    // Whole numbers are buffers of positions, or quantized weights: no description asks for them.
    let shape = |info: &TensorInfo| match info.dtype {
        Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16 => info.shape.clone(),
        _ => Vec::new(),
    };
    Ok(tensors.into_iter().map(|(name, info)| (name, shape(info))).collect())
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Problems {
    Problem::error(Code::BadCheckpoint, format!("this file is damaged: {cause}"))
        .at(path.display())
        .hint("copy it again, or use another checkpoint")
        .into()
}
