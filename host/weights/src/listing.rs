//! The tensors that a model's files hold, and those that its description wants.

use std::collections::BTreeMap;
use std::ops::Range;

use recipec_plan::Result;
use recipec_plan::parameters::{ParameterSpec, matches};
use recipec_plan::schema::{Pretrained, Quantization, StoredWeights};
use recipec_plan::tensor_map::{Mapping, expand, renamed};
use recipec_store::Progress;
use recipec_store::inputs::Folder;
use safetensors::Dtype;

use crate::bitsandbytes;
use crate::pickle::{OpenPickle, headers_of, is_pickle, unreadable};
use crate::quantized::{fp8_block, mxfp4_shape};
use crate::tensor_file::{Header, damaged, read_headers, read_rows};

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
    /// Once it is decoded. For bitsandbytes, whose headers do not tell it, just the codes' number.
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    pub encoding: Option<Encoding>,
}

pub(crate) enum Encoding {
    Fp8 { scales: Box<Listed>, block: [usize; 2] },
    Mxfp4 { scales: Box<Listed> },
    Bitsandbytes(Box<FourBit>),
}

/// What bitsandbytes' codes are decoded by.
pub(crate) struct FourBit {
    pub state: Listed,
    /// By the ends of their names.
    pub tensors: BTreeMap<&'static str, Listed>,
}

impl FourBit {
    pub fn is_nested(&self) -> bool {
        self.tensors.contains_key(bitsandbytes::NESTED_SCALES)
    }
}

/// By the names that the rules know them by.
pub(crate) type Listing = BTreeMap<String, Listed>;

impl Listed {
    pub fn four_bit(&self) -> Option<&FourBit> {
        if let Some(Encoding::Bitsandbytes(parts)) = &self.encoding { Some(parts) } else { None }
    }

    pub fn has_shape(&self, shape: &[usize]) -> bool {
        match (self.four_bit(), shape) {
            (Some(_), &[rows, columns]) => rows
                .checked_mul(columns)
                .is_some_and(|count| count.div_ceil(2) == self.shape[0] / 2),
            (Some(_), _) => false,
            (None, _) => self.shape == shape,
        }
    }

    /// Others are buffers of positions, or quantized weights that lack their scales.
    pub fn is_readable(&self) -> bool {
        self.encoding.is_some()
            || [Dtype::F64, Dtype::F32, Dtype::F16, Dtype::BF16].contains(&self.dtype)
    }
}

pub(crate) fn is_carried(stored: &StoredWeights, name: &str) -> bool {
    stored.carried.iter().any(|pattern| matches(name, pattern))
}

/// Of each file's `headers`. A quantized tensor and its scales count as one.
pub(crate) fn listing(stored: &StoredWeights, headers: Vec<Vec<Header>>) -> Listing {
    let mut tensors = Listing::new();
    for (file, headers) in stored.files.iter().zip(headers) {
        for (name, shape, dtype) in headers {
            let known_as = renamed(stored, &name);
            tensors.insert(
                known_as,
                Listed { file: file.clone(), name, shape, dtype, encoding: None },
            );
        }
    }
    for name in Vec::from_iter(tensors.keys().cloned()) {
        match stored.quantization {
            Some(Quantization::Fp8 { block }) => join_fp8(&mut tensors, &name, block),
            Some(Quantization::Mxfp4 {}) => join_mxfp4(&mut tensors, &name),
            Some(Quantization::Bitsandbytes {}) => join_bitsandbytes(&mut tensors, &name),
            None => break,
        };
    }
    tensors
}

fn join_fp8(tensors: &mut Listing, name: &str, block: Option<[usize; 2]>) -> Option<()> {
    let scales_name = format!("{name}_scale_inv");
    let own = tensors.get(name).filter(|own| own.dtype == Dtype::F8_E4M3)?;
    let scales =
        tensors.get(&scales_name).filter(|it| it.is_readable() || it.dtype == Dtype::F8_E8M0)?;
    let block = fp8_block(&own.shape, &scales.shape, block)?;
    let scales = tensors.remove(&scales_name)?.into();
    tensors.get_mut(name)?.encoding = Some(Encoding::Fp8 { scales, block });
    // Activations are not quantized here.
    let start = name.strip_suffix("weight").map_or(format!("{name}_"), str::to_owned);
    tensors.remove(&format!("{start}activation_scale"));
    Some(())
}

fn join_mxfp4(tensors: &mut Listing, blocks_name: &str) -> Option<()> {
    let name = blocks_name.strip_suffix("_blocks")?;
    let scales_name = format!("{name}_scales");
    let shape_of =
        |name: &str| tensors.get(name).filter(|it| it.dtype.bitsize() == 8).map(|it| &it.shape);
    let shape = mxfp4_shape(shape_of(blocks_name)?, shape_of(&scales_name)?)?;
    let encoding = Some(Encoding::Mxfp4 { scales: tensors.remove(&scales_name)?.into() });
    let blocks = tensors.remove(blocks_name)?;
    tensors.insert(name.to_owned(), Listed { shape, encoding, ..blocks });
    Some(())
}

fn join_bitsandbytes(tensors: &mut Listing, name: &str) -> Option<()> {
    let named = |ending: &str| format!("{name}.{ending}");
    let is_state = |name: &String| {
        tensors.get(name).is_some_and(|it| bitsandbytes::can_be_state(it.dtype, &it.shape))
    };
    let state = bitsandbytes::STATES.map(named).into_iter().find(is_state)?;
    // For FSDP the codes are stored under the type of the other weights.
    let codes = tensors.get(name).filter(|codes| !is_pickle(&codes.file))?;
    let bytes = codes.shape.iter().product::<usize>() * codes.dtype.bitsize() / 8;
    let expected =
        bitsandbytes::companions(bytes, tensors.contains_key(&named(bitsandbytes::NESTED_SCALES)));
    let is_there = |&(ending, dtype, len): &(&str, Dtype, usize)| {
        tensors.get(&named(ending)).is_some_and(|it| it.dtype == dtype && it.shape == [len])
    };
    expected.iter().all(is_there).then_some(())?;

    let state = tensors.remove(&state)?;
    let others =
        expected.iter().filter_map(|(ending, ..)| Some((*ending, tensors.remove(&named(ending))?)));
    let parts = FourBit { state, tensors: others.collect() };
    let codes = tensors.get_mut(name)?;
    codes.shape = vec![2 * bytes];
    codes.encoding = Some(Encoding::Bitsandbytes(parts.into()));
    Some(())
}

/// A folder's weights, of which a repository's are fetched only as far as they are read.
#[derive(Clone, Copy)]
pub(crate) struct Files<'a> {
    pub folder: &'a Folder,
    pub open_pickle: OpenPickle,
    pub progress: &'a dyn Progress,
}

impl Files<'_> {
    pub fn list(self, stored: &StoredWeights) -> Result<Listing> {
        let headers = |file: &String| {
            if !is_pickle(file) {
                return read_headers(self.folder, file);
            }
            // A pickle has no header to read on its own.
            let path = self.folder.local(file, self.progress)?;
            Ok(headers_of(&*(self.open_pickle)(&path).map_err(|cause| unreadable(&path, &cause))?))
        };
        Ok(listing(stored, stored.files.iter().map(headers).collect::<Result<_>>()?))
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
