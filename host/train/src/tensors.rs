//! Between Candle's tensors and the numbers in files.

use std::path::Path;

use candle_core::pickle::PthTensors;
use candle_core::{DType, Device, Tensor};
use recipec_plan::Result;
use recipec_weights::Pickle;

use crate::compute::compute;

/// Writing copies them, and a whole embedding would raise the peak of memory.
const NUMBERS_AT_ONCE: usize = 1 << 18;

pub(crate) fn tensor_of(numbers: Vec<f32>, shape: &[usize]) -> Result<Tensor> {
    compute(|| Tensor::from_vec(numbers, shape, &Device::Cpu))
}

pub(crate) fn numbers_of(tensor: &Tensor) -> Result<Vec<f32>> {
    compute(|| tensor.flatten_all()?.to_vec1())
}

/// The numbers of all the tensors, a few at a time.
pub(crate) fn in_pieces(
    tensors: impl Iterator<Item = Result<Tensor>>,
) -> impl Iterator<Item = Result<Vec<f32>>> {
    tensors.flat_map(|tensor| {
        let count = tensor.as_ref().map_or(1, Tensor::elem_count);
        (0..count).step_by(NUMBERS_AT_ONCE).map(move |start| {
            let tensor = tensor.clone()?;
            let length = NUMBERS_AT_ONCE.min(count - start);
            compute(|| tensor.flatten_all()?.narrow(0, start, length)?.to_vec1())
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
