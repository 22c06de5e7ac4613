//! The tensors that a model's files hold, and those that its description wants.

use std::collections::BTreeMap;
use std::ops::Range;

use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Pretrained, StoredWeights};
use recipec_plan::tensor_map::{Mapping, expand, renamed};
use recipec_store::Progress;
use recipec_store::inputs::Folder;

use crate::pickle::{OpenPickle, is_pickle, unreadable};
use crate::tensor_file::{damaged, read_rows, read_shapes};

pub(crate) fn stored_rows(spec: &ParameterSpec) -> usize {
    spec.shape[0] - spec.added_rows
}

pub(crate) fn wanted<'a>(
    pretrained: &Pretrained,
    stored: &StoredWeights,
    specs: &'a [ParameterSpec],
) -> Vec<Mapping<'a>> {
    let mut mappings = expand(&stored.tensors, specs);
    mappings.retain(|mapping| mapping.parameters.iter().any(|spec| spec.comes_from(pretrained)));
    mappings
}

/// A tensor in a file.
pub(crate) struct Listed {
    pub file: String,
    pub name: String,
    pub shape: Vec<usize>,
}

/// A folder's weights, of which a repository's are fetched only as far as they are read.
#[derive(Clone, Copy)]
pub(crate) struct Files<'a> {
    pub folder: &'a Folder,
    pub open_pickle: OpenPickle,
    pub progress: &'a dyn Progress,
}

impl Files<'_> {
    /// By the names that the rules know them by.
    pub fn list(self, stored: &StoredWeights) -> Result<BTreeMap<String, Listed>> {
        let mut tensors = BTreeMap::new();
        for file in &stored.files {
            let shapes = if is_pickle(file) {
                // A pickle has no header to read on its own.
                let path = self.folder.local(file, self.progress)?;
                (self.open_pickle)(&path).map_err(|cause| unreadable(&path, &cause))?.shapes()
            } else {
                read_shapes(self.folder, file)?
            };
            for (name, shape) in shapes {
                tensors.insert(renamed(stored, &name), Listed { file: file.clone(), name, shape });
            }
        }
        Ok(tensors)
    }

    /// The numbers of a matrix in each of these `ranges` of rows.
    pub fn rows(self, tensor: &Listed, ranges: &[Range<usize>]) -> Result<Vec<Vec<f32>>> {
        if !is_pickle(&tensor.file) {
            return read_rows(self.folder, &tensor.file, &tensor.name, ranges);
        }
        let path = self.folder.local(&tensor.file, self.progress)?;
        let whole = (self.open_pickle)(&path).and_then(|file| file.numbers(&tensor.name));
        let whole = whole.map_err(|cause| unreadable(&path, &cause))?;
        let width = tensor.shape.last().copied().unwrap_or(1);
        let part = |rows: &Range<usize>| {
            let numbers = whole.get(rows.start * width..rows.end * width);
            let absent = || damaged(&path, format!("`{}` lacks the rows {rows:?}", tensor.name));
            numbers.map(<[f32]>::to_vec).ok_or_else(absent)
        };
        ranges.iter().map(part).collect()
    }
}
