//! Reads one parameter at a time from other programs' files.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use recipec_plan::Result;
use recipec_plan::nf4::{Layout, Scales};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Pretrained, StoredWeights};
use recipec_store::files::inside;

use crate::bitsandbytes::{self, State};
use crate::four_bit::{FourBitMatrix, StoredScales};
use crate::joining::{part_of, transposed};
use crate::listing::{Encoding, FourBit, Listed, Listing, is_carried, listing, wanted};
use crate::pickle::{OpenPickle, Pickle, headers_of, is_pickle, unreadable};
use crate::places::{Place, places};
use crate::quantized::{decode_mxfp4, mxfp4_bytes, scale_fp8};
use crate::tensor_file::{Entry, TensorFile, Verbatim, damaged};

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
    pub fn carried(&self) -> Result<(Vec<Verbatim<'_>>, Vec<Entry>)> {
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
                _ => decoded.push(Entry::of_numbers(name.clone(), self.shape_of(tensor)?)),
            }
        }
        verbatim.sort_by_key(|tensor| Reverse(tensor.info.dtype.bitsize()));
        Ok((verbatim, decoded))
    }

    /// The numbers of a carried tensor.
    pub fn whole(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = &self.tensors[name];
        self.decoded(tensor, 0..self.shape_of(tensor)?.iter().product())
    }

    fn shape_of(&self, tensor: &Listed) -> Result<Vec<usize>> {
        Ok(match &tensor.encoding {
            Some(Encoding::Bitsandbytes(parts)) => self.state(tensor, parts)?.shape.into(),
            _ => tensor.shape.clone(),
        })
    }

    fn find(&self, spec: &ParameterSpec) -> Result<(&Place, &Listed)> {
        let absent = || damaged(&self.folder, format!("it has no `{}`", spec.name));
        let place = self.places.get(&spec.name).ok_or_else(absent)?;
        let tensor = self
            .tensors
            .get(&place.tensor)
            .filter(|it| it.has_shape(&place.shape) && it.is_readable());
        let misfit = || {
            damaged(
                &self.folder,
                format!("it has no `{}` of shape {:?}", place.tensor, place.shape),
            )
        };
        let tensor = tensor.ok_or_else(misfit)?;
        match tensor.four_bit().is_none() || self.shape_of(tensor)?[1..] == spec.shape[1..] {
            true => Ok((place, tensor)),
            false => Err(misfit()),
        }
    }

    /// The parameter's numbers, without its added rows.
    pub fn load(&self, spec: &ParameterSpec) -> Result<Vec<f32>> {
        let (place @ Place { matrix, own, .. }, tensor) = self.find(spec)?;
        if place.runs == 1 && !place.is_transposed {
            return self.decoded(tensor, matrix.start + own.start..matrix.start + own.end);
        }
        Ok(part_of(&self.matrix(spec, place, tensor)?, place.runs, own))
    }

    /// All of the matrix that holds it, with a row for each output.
    fn matrix(&self, spec: &ParameterSpec, place: &Place, tensor: &Listed) -> Result<Vec<f32>> {
        let numbers = self.decoded(tensor, place.matrix.clone())?;
        Ok(match place.is_transposed && tensor.four_bit().is_none() {
            true => transposed(&numbers, place.matrix.len() / spec.shape[1]),
            false => numbers,
        })
    }

    /// Its words. A part of a stored matrix has the numbers that bitsandbytes gives the whole.
    pub fn load_four_bit(&self, spec: &ParameterSpec, layout: Layout) -> Result<Vec<u32>> {
        let (place, tensor) = self.find(spec)?;
        let whole = match (tensor.four_bit(), layout.scales) {
            (Some(parts), _) => self.four_bit(tensor, parts)?,
            (None, Scales::Nested) => FourBitMatrix::quantize(&self.load(spec)?, layout.shape),
            (None, Scales::Plain) => {
                let shape = [place.matrix.len() / layout.shape[1], layout.shape[1]];
                FourBitMatrix::quantize(&self.matrix(spec, place, tensor)?, shape)
            }
        };
        match layout.scales {
            _ if whole.layout == layout => Ok(whole.words),
            Scales::Plain if place.has_whole_blocks() => {
                Ok(whole.part(&place.pieces(), layout.shape))
            }
            _ => Err(damaged(
                &self.folder,
                format!("`{}` is quantized otherwise than the plan says", place.tensor),
            )),
        }
    }

    fn state(&self, codes: &Listed, parts: &FourBit) -> Result<State> {
        let state =
            State::parse(&self.bytes(&parts.state, 0..parts.state.shape[0])?, parts.is_nested());
        let fits = |state: &State| codes.has_shape(&state.shape);
        let cause = format!("`{}` does not describe its codes, in blocks of 64", parts.state.name);
        state.filter(fits).ok_or_else(|| damaged(&self.folder.join(&codes.file), cause))
    }

    fn four_bit(&self, codes: &Listed, parts: &FourBit) -> Result<FourBitMatrix> {
        let State { shape, offset } = self.state(codes, parts)?;
        let all = |name: &str| 0..parts.tensors[name].shape[0];
        let numbers = |name: &str| self.plain(&parts.tensors[name], all(name));
        let scales = match parts.is_nested() {
            false => StoredScales::Plain(&numbers(bitsandbytes::SCALES)?),
            true => StoredScales::Nested {
                bytes: &self
                    .bytes(&parts.tensors[bitsandbytes::SCALES], all(bitsandbytes::SCALES))?,
                offset,
                table: &numbers(bitsandbytes::NESTED_VALUES)?,
                scales: &numbers(bitsandbytes::NESTED_SCALES)?,
            },
        };
        let codes = self.bytes(codes, 0..codes.shape[0] / 2)?;
        Ok(FourBitMatrix::of_parts(shape, &numbers(bitsandbytes::VALUES)?, &codes, scales))
    }

    /// `numbers` are whole rows.
    fn decoded(&self, tensor: &Listed, numbers: Range<usize>) -> Result<Vec<f32>> {
        match &tensor.encoding {
            None => self.plain(tensor, numbers),
            Some(Encoding::Bitsandbytes(parts)) => {
                Ok(self.four_bit(tensor, parts)?.decode()[numbers].to_vec())
            }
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
