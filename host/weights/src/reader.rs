//! Reads one parameter at a time from other programs' files.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Pretrained, StoredWeights};
use recipec_plan::tensor_map::Mapping;
use recipec_store::files::inside;

use crate::joining::{part_of, transposed};
use crate::listing::{Encoding, Listed, Listing, is_carried, listing, stored_rows, wanted};
use crate::pickle::{OpenPickle, Pickle, headers_of, is_pickle, unreadable};
use crate::quantized::{decode_mxfp4, mxfp4_bytes, scale_fp8};
use crate::tensor_file::{TensorFile, Verbatim, damaged};

pub struct Reader {
    folder: PathBuf,
    files: HashMap<String, File>,
    tensors: Listing,
    places: HashMap<String, Place>,
    carried: Vec<String>,
}

enum File {
    Safetensors(TensorFile),
    Pickle(Box<dyn Pickle>),
}

/// Where a parameter lies.
struct Place {
    tensor: String,
    shape: Vec<usize>,
    /// The numbers of the matrix that holds it, which in a stack is one of several.
    matrix: Range<usize>,
    /// Its own within that, were it neither transposed nor interleaved.
    own: Range<usize>,
    is_transposed: bool,
    runs: usize,
}

fn places(mapping: &Mapping) -> Vec<(String, Place)> {
    let size = |spec: &ParameterSpec| stored_rows(spec) * spec.shape[1..].iter().product::<usize>();
    let mut places = Vec::new();
    for (number, parameters) in mapping.matrices().enumerate() {
        let matrix_size: usize = parameters.iter().map(|spec| size(spec)).sum();
        let mut start = 0;
        for spec in parameters {
            let place = Place {
                tensor: mapping.name.clone(),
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
        let (mut files, mut headers) = (HashMap::new(), Vec::new());
        for name in &stored.files {
            let path = inside(folder, name)?;
            let file = if is_pickle(name) {
                let file = open_pickle(&path).map_err(|cause| unreadable(&path, &cause))?;
                headers.push(headers_of(&*file));
                File::Pickle(file)
            } else {
                let file = TensorFile::open(&path)?;
                headers.push(file.headers());
                File::Safetensors(file)
            };
            files.insert(name.clone(), file);
        }
        let tensors = listing(stored, headers);
        let carried = tensors.keys().filter(|name| is_carried(stored, name)).cloned().collect();
        let places = wanted(pretrained, stored, specs).iter().flat_map(places).collect();
        Ok(Self { folder: folder.to_owned(), files, tensors, places, carried })
    }

    /// The carried tensors that can be copied as they are, and the names and shapes of those that
    /// must be decoded. Wider types come first, so that each starts at a multiple of its size.
    pub fn carried(&self) -> (Vec<Verbatim<'_>>, Vec<(String, Vec<usize>)>) {
        let (mut verbatim, mut decoded) = (Vec::new(), Vec::new());
        for name in &self.carried {
            let tensor = &self.tensors[name];
            match &self.files[&tensor.file] {
                File::Safetensors(file) if tensor.encoding.is_none() => {
                    verbatim.extend(file.info(&tensor.name).map(|info| Verbatim {
                        name,
                        file,
                        info,
                    }));
                }
                _ => decoded.push((name.clone(), tensor.shape.clone())),
            }
        }
        verbatim.sort_by_key(|tensor| Reverse(tensor.info.dtype.bitsize()));
        (verbatim, decoded)
    }

    /// The numbers of a carried tensor.
    pub fn whole(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = &self.tensors[name];
        self.decoded(tensor, 0..tensor.shape.iter().product())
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
        let tensor = self
            .tensors
            .get(&place.tensor)
            .filter(|it| it.shape == place.shape && it.is_readable());
        let absent = || {
            damaged(
                &self.folder,
                format!("it has no `{}` of shape {:?}", place.tensor, place.shape),
            )
        };
        self.decoded(tensor.ok_or_else(absent)?, numbers)
    }

    /// `numbers` are whole rows.
    fn decoded(&self, tensor: &Listed, numbers: Range<usize>) -> Result<Vec<f32>> {
        match &tensor.encoding {
            None => self.plain(tensor, numbers),
            Some(Encoding::Fp8 { scales, block }) => {
                let mut values = self.plain(tensor, numbers.clone())?;
                let scales = self.plain(scales, 0..scales.shape.iter().product())?;
                scale_fp8(&mut values, numbers.start, &tensor.shape, &scales, *block);
                Ok(values)
            }
            Some(Encoding::Mxfp4 { scales }) => {
                let inputs = tensor.shape[tensor.shape.len() - 2];
                let size = inputs * tensor.shape[tensor.shape.len() - 1];
                let matrices = numbers.start / size * size..numbers.end.next_multiple_of(size);
                let [of_blocks, of_scales] = mxfp4_bytes(&matrices);
                let stored =
                    decode_mxfp4(&self.bytes(tensor, of_blocks)?, &self.bytes(scales, of_scales)?);
                let turned = stored.chunks(size).flat_map(|matrix| transposed(matrix, inputs));
                Ok(turned.skip(numbers.start - matrices.start).take(numbers.len()).collect())
            }
        }
    }

    fn bytes(&self, tensor: &Listed, bytes: Range<usize>) -> Result<Vec<u8>> {
        match &self.files[&tensor.file] {
            File::Safetensors(file) => file.load_bytes(&tensor.name, bytes),
            File::Pickle(_) => Err(damaged(&self.folder.join(&tensor.file), "it holds no bytes")),
        }
    }

    fn plain(&self, tensor: &Listed, numbers: Range<usize>) -> Result<Vec<f32>> {
        let path = self.folder.join(&tensor.file);
        match &self.files[&tensor.file] {
            File::Safetensors(file) => file.load_part(&tensor.name, &tensor.shape, numbers),
            File::Pickle(file) => {
                let mut whole =
                    file.numbers(&tensor.name).map_err(|cause| damaged(&path, cause))?;
                if whole.len() != tensor.shape.iter().product::<usize>() {
                    return Err(damaged(&path, format!("`{}` has another shape", tensor.name)));
                }
                whole.truncate(numbers.end);
                whole.drain(..numbers.start);
                Ok(whole)
            }
        }
    }
}
