//! Between Candle's tensors and the numbers in files.

use std::path::Path;

use candle_core::pickle::PthTensors;
use candle_core::{DType, Device, Tensor, WithDType};
use recipec_plan::Result;
use recipec_plan::parameters::ParameterSpec;
use recipec_weights::tensor_file::Piece;
use recipec_weights::{FourBitMatrix, Pickle};

use crate::compute::compute;

/// Writing copies them, and a whole embedding would raise the peak of memory.
const NUMBERS_AT_ONCE: usize = 1 << 18;

pub(crate) fn tensor_of(numbers: Vec<impl WithDType>, shape: &[usize]) -> Result<Tensor> {
    compute(|| Tensor::from_vec(numbers, shape, &Device::Cpu))
}

pub(crate) fn numbers_of(tensor: &Tensor) -> Result<Vec<f32>> {
    compute(|| tensor.flatten_all()?.to_vec1())
}

/// A parameter's value in f32, even if it is kept in four bits.
pub(crate) fn dense(spec: &ParameterSpec, value: Tensor) -> Result<Tensor> {
    let Some(layout) = spec.nf4 else { return Ok(value) };
    tensor_of(FourBitMatrix { layout, words: compute(|| value.to_vec1())? }.decode(), &layout.shape)
}

/// The numbers of all the tensors, a few at a time.
pub(crate) fn in_pieces(
    tensors: impl Iterator<Item = Result<Tensor>>,
) -> impl Iterator<Item = Result<Piece>> {
    tensors.flat_map(|tensor| {
        let count = tensor.as_ref().map_or(1, Tensor::elem_count);
        (0..count).step_by(NUMBERS_AT_ONCE).map(move |start| {
            let tensor = tensor.clone()?;
            let length = NUMBERS_AT_ONCE.min(count - start);
            compute(|| {
                let piece = tensor.flatten_all()?.narrow(0, start, length)?;
                match piece.dtype() {
                    DType::U32 => piece.to_vec1().map(Piece::Words),
                    _ => piece.to_vec1().map(Piece::Numbers),
                }
            })
        })
    })
}

/// Nothing in the file is executed.
pub fn open_pickle(path: &Path) -> Result<Box<dyn Pickle>, String> {
    let file = PthTensors::new(path, None).map_err(|error| error.to_string())?;
    Ok(Box::new(PytorchFile(file)))
}

struct PytorchFile(PthTensors);

impl Pickle for PytorchFile {
    fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let infos = self.0.tensor_infos().iter();
        infos.map(|(name, info)| (name.clone(), info.layout.dims().to_vec())).collect()
    }

    fn numbers(&self, name: &str) -> Result<Vec<f32>, String> {
        let read = || match self.0.get(name)? {
            Some(tensor) => tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1(),
            None => candle_core::bail!("it has no `{name}`"),
        };
        read().map_err(|error| error.to_string())
    }
}
