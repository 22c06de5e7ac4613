//! Choosing the kernels, and calling into them.

use recipec_ops::{Kernels, Portable, TunedCpu};
use recipec_plan::{Code, Problem, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelChoice {
    Tuned,
    Portable,
}

impl KernelChoice {
    pub(crate) fn kernels(self) -> &'static dyn Kernels {
        match self {
            Self::Tuned => &TunedCpu,
            Self::Portable => &Portable,
        }
    }
}

/// Runs tensor work on the thread pool. From outside it, each of a step's hundreds of kernels
/// would have to wake the pool and sleep. A valid plan gives the engine no reason to fail.
pub(crate) fn compute<T: Send>(work: impl FnOnce() -> candle_core::Result<T> + Send) -> Result<T> {
    rayon::scope(|_| work()).map_err(|error| {
        Problem::error(Code::Internal, format!("the engine failed: {error}"))
            .hint("please report this, with the plan")
            .into()
    })
}
