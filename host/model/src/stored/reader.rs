//! Reads one parameter at a time from other programs' files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use candle_core::pickle::PthTensors;
use candle_core::{DType, Tensor};
use recipec_data::inputs::inside;
use recipec_plan::Result;
use recipec_plan::parameters::{self, ParameterSpec};
use recipec_plan::schema::{Model, Pretrained, StoredWeights};
use recipec_plan::tensor_map::renamed;

use super::{is_pickle, stored_rows, unreadable_pickle, wanted};
use crate::tensor_file::{TensorFile, damaged};

pub struct Reader {
    folder: PathBuf,
    files: Vec<(PathBuf, File)>,
    places: HashMap<String, Place>,
}

enum File {
    Safetensors(TensorFile),
    Pickle(PthTensors),
}

/// Where a parameter lies: in which tensor of which file, from which row on.
struct Place {
    file: usize,
    tensor: String,
    shape: Vec<usize>,
    is_transposed: bool,
    first_row: usize,
}

impl Reader {
    pub fn open(
        model: &Model,
        pretrained: &Pretrained,
        stored: &StoredWeights,
        folder: &Path,
    ) -> Result<Self> {
        let (mut files, mut homes) = (Vec::new(), HashMap::new());
        for name in &stored.files {
            let path = inside(folder, name)?;
            let (tensors, file) = if is_pickle(name) {
                let file = PthTensors::new(&path, None)
                    .map_err(|error| unreadable_pickle(&path, error))?;
                (file.tensor_infos().keys().cloned().collect(), File::Pickle(file))
            } else {
                let file = TensorFile::open(&path)?;
                (file.names(), File::Safetensors(file))
            };
            homes.extend(
                tensors.into_iter().map(|name| (renamed(stored, &name), (files.len(), name))),
            );
            files.push((path, file));
        }
        let (specs, mut places) = (parameters::list(model), HashMap::new());
        for mapping in wanted(pretrained, stored, &specs) {
            let Some((file, tensor)) = homes.get(&mapping.name) else { continue };
            let mut first_row = 0;
            for spec in &mapping.parameters {
                let (shape, is_transposed) = (mapping.shape(stored_rows), mapping.transposed);
                let place =
                    Place { file: *file, tensor: tensor.clone(), shape, is_transposed, first_row };
                places.insert(spec.name.clone(), place);
                first_row += stored_rows(spec);
            }
        }
        Ok(Self { folder: folder.to_owned(), files, places })
    }

    /// The parameter in f32, without its added rows.
    pub fn load(&self, spec: &ParameterSpec) -> Result<Tensor> {
        let absent = || damaged(&self.folder, format!("it has no `{}`", spec.name));
        let place = self.places.get(&spec.name).ok_or_else(absent)?;
        let (path, file) = &self.files[place.file];
        let whole = match file {
            File::Safetensors(file)
                if let (&[count, width], false) = (&place.shape[..], place.is_transposed) =>
            {
                let rows = place.first_row..place.first_row + stored_rows(spec);
                return file.load_rows(&place.tensor, [count, width], rows);
            }
            File::Safetensors(file) => file.load(&place.tensor, &place.shape)?,
            File::Pickle(file) => {
                file.get(&place.tensor).map_err(|error| damaged(path, error))?.ok_or_else(absent)?
            }
        };
        let part = || {
            let whole = whole.reshape(&*place.shape)?.to_dtype(DType::F32)?;
            let whole = if place.is_transposed { whole.t()? } else { whole };
            whole.narrow(0, place.first_row, stored_rows(spec))?.contiguous()
        };
        part().map_err(|error| damaged(path, error))
    }
}

/// Fills the rows that stored weights lack with the mean of the others.
pub fn with_added_rows(stored: Tensor, spec: &ParameterSpec) -> candle_core::Result<Tensor> {
    let whole = match spec.added_rows {
        0 => stored,
        added => Tensor::cat(&[&stored, &stored.mean_keepdim(0)?.repeat((added, 1))?], 0)?,
    };
    if whole.dims() != spec.shape {
        candle_core::bail!("`{}` has the shape {:?}", spec.name, whole.dims());
    }
    Ok(whole)
}
