//! Safetensors files, read and written a tensor at a time.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use candle_core::safetensors::Load;
use candle_core::{DType, Device, Tensor};
use memmap2::Mmap;
use recipec_data::files::{self, IoContext};
use recipec_plan::{Code, Problem, Problems, Result};
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{SafeTensors, View};
use serde_json::{Map, json};

const LENGTH_BYTES: usize = 8;

/// Equal tensors give equal bytes. The crate's own writer would make the file private to its
/// owner, which suits no shared run folder.
pub(crate) fn write<'a>(
    path: &Path,
    tensors: impl Iterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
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

pub(crate) struct TensorFile {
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

pub(crate) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Problems {
    Problem::error(Code::BadCheckpoint, format!("this file is damaged: {cause}"))
        .at(path.display())
        .hint("copy it again, or use another checkpoint")
        .into()
}
