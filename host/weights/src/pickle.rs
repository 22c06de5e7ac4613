//! PyTorch's `.bin` files. Candle reads them, and the caller brings that, so that the compiler can
//! do without Candle.

use std::path::Path;

use recipec_plan::{Code, Problem, Problems};
use safetensors::Dtype;

use crate::tensor_file::Header;

pub trait Pickle: Send + Sync {
    fn shapes(&self) -> Vec<(String, Vec<usize>)>;
    /// The whole tensor, row by row.
    fn numbers(&self, name: &str) -> Result<Vec<f32>, String>;
}

pub type OpenPickle = fn(&Path) -> Result<Box<dyn Pickle>, String>;

/// Its numbers come as f32, whatever it holds.
pub(crate) fn headers_of(file: &dyn Pickle) -> Vec<Header> {
    file.shapes().into_iter().map(|(name, shape)| (name, shape, Dtype::F32)).collect()
}

pub(crate) fn is_pickle(file: &str) -> bool {
    !file.ends_with(".safetensors")
}

pub(crate) fn unreadable(path: &Path, cause: &str) -> Problems {
    let message =
        format!("cannot read these PyTorch weights: {}", cause.lines().next().unwrap_or(""));
    Problem::error(Code::UnsupportedModel, message)
        .at(path.display())
        .hint("convert them to safetensors; files from before PyTorch 1.6 cannot be read")
        .into()
}
