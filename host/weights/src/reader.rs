//! Reads one parameter at a time from other programs' files.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Pretrained, StoredWeights};
use recipec_plan::tensor_map::{Mapping, renamed};
use recipec_store::files::inside;

use crate::joining::{part_of, transposed};
use crate::listing::{stored_rows, wanted};
use crate::pickle::{OpenPickle, Pickle, is_pickle, unreadable};
use crate::tensor_file::{TensorFile, damaged};

pub struct Reader {
    folder: PathBuf,
    files: Vec<(PathBuf, File)>,
    places: HashMap<String, Place>,
}

enum File {
    Safetensors(TensorFile),
    Pickle(Box<dyn Pickle>),
}

/// Where a parameter lies.
struct Place {
    file: usize,
    tensor: String,
    shape: Vec<usize>,
    /// The numbers of the matrix that holds it, which in a stack is one of several.
    matrix: Range<usize>,
    /// Its own within that, were it neither transposed nor interleaved.
    own: Range<usize>,
    is_transposed: bool,
    runs: usize,
}

fn places(mapping: &Mapping, file: usize, tensor: &str) -> Vec<(String, Place)> {
    let size = |spec: &ParameterSpec| stored_rows(spec) * spec.shape[1..].iter().product::<usize>();
    let mut places = Vec::new();
    for (number, parameters) in mapping.matrices().enumerate() {
        let matrix_size: usize = parameters.iter().map(|spec| size(spec)).sum();
        let mut start = 0;
        for spec in parameters {
            let place = Place {
                file,
                tensor: tensor.to_owned(),
                shape: mapping.shape(stored_rows),
                matrix: number * matrix_size..(number + 1) * matrix_size,
                own: start..start + size(spec),
                is_transposed: mapping.transposed,
                runs: mapping.runs,
            };
            start = place.own.end;
            places.push((spec.name.clone(), place));
        }
    }
    places
}

impl Reader {
    pub fn open(
        specs: &[ParameterSpec],
        (pretrained, stored): (&Pretrained, &StoredWeights),
        folder: &Path,
        open_pickle: OpenPickle,
    ) -> Result<Self> {
        let (mut files, mut homes) = (Vec::new(), HashMap::new());
        for name in &stored.files {
            let path = inside(folder, name)?;
            let (tensors, file) = if is_pickle(name) {
                let file = open_pickle(&path).map_err(|cause| unreadable(&path, &cause))?;
                (file.shapes().into_iter().map(|(name, _)| name).collect(), File::Pickle(file))
            } else {
                let file = TensorFile::open(&path)?;
                (file.names(), File::Safetensors(file))
            };
            homes.extend(
                tensors.into_iter().map(|name| (renamed(stored, &name), (files.len(), name))),
            );
            files.push((path, file));
        }
        let in_files = |mapping: &Mapping| {
            homes.get(&mapping.name).map(|(file, tensor)| places(mapping, *file, tensor))
        };
        let places =
            wanted(pretrained, stored, specs).iter().filter_map(in_files).flatten().collect();
        Ok(Self { folder: folder.to_owned(), files, places })
    }

    /// The parameter's numbers, without its added rows.
    pub fn load(&self, spec: &ParameterSpec) -> Result<Vec<f32>> {
        let absent = || damaged(&self.folder, format!("it has no `{}`", spec.name));
        let place = self.places.get(&spec.name).ok_or_else(absent)?;
        let Place { matrix, own, .. } = place;
        if place.runs == 1 && !place.is_transposed {
            return self.read(place, matrix.start + own.start..matrix.start + own.end);
        }
        let mut numbers = self.read(place, matrix.clone())?;
        if place.is_transposed {
            numbers = transposed(&numbers, matrix.len() / spec.shape[1]);
        }
        Ok(part_of(&numbers, place.runs, own))
    }

    fn read(&self, place: &Place, numbers: Range<usize>) -> Result<Vec<f32>> {
        let (path, file) = &self.files[place.file];
        match file {
            File::Safetensors(file) => file.load_part(&place.tensor, &place.shape, numbers),
            File::Pickle(file) => {
                let mut whole =
                    file.numbers(&place.tensor).map_err(|cause| damaged(path, cause))?;
                if whole.len() != place.shape.iter().product::<usize>() {
                    return Err(damaged(path, format!("`{}` has another shape", place.tensor)));
                }
                whole.truncate(numbers.end);
                whole.drain(..numbers.start);
                Ok(whole)
            }
        }
    }
}
