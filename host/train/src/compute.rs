//! Runs tensor work, and words its failures for the user.

use candle_core::Error;
use recipec_ops::is_out_of_memory;
use recipec_plan::{Code, Problem, Problems, Result};

const GPU_IS_FULL: &str = "the GPU ran out of memory";

/// Runs tensor work on the thread pool. From outside it, each of a step's hundreds of kernels
/// would have to wake the pool and sleep.
pub(crate) fn compute<T: Send>(work: impl FnOnce() -> candle_core::Result<T> + Send) -> Result<T> {
    rayon::scope(|_| work()).map_err(diagnose)
}

/// For a trained model, on whose memory the settings of training have no effect.
pub(crate) fn infer<T: Send>(work: impl FnOnce() -> candle_core::Result<T> + Send) -> Result<T> {
    rayon::scope(|_| work()).map_err(|error| match is_out_of_memory(&error) {
        true => out_of_memory(GPU_IS_FULL)
            .hint("lower `--batch`, or use `--devices cpu` or a GPU on which `nvidia-smi` shows more free memory")
            .into(),
        false => diagnose(error),
    })
}

/// Candle may append a backtrace.
pub(crate) fn first_line(error: &Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

/// For a device, or a machine, that has run out of memory.
pub fn out_of_memory(message: impl Into<String>) -> Problem {
    Problem::error(Code::OutOfMemory, message).hint(
        "lower `train.micro_batch`, or set `train.recompute=true` or, on several devices, \
         `parallel.shard=full`; none of them changes the result, and the run resumes",
    )
}

/// Candle keeps the GPU libraries' errors only as text. Apart from those, a valid plan gives the
/// engine no reason to fail.
pub(crate) fn diagnose(error: Error) -> Problems {
    let cause = first_line(&error);
    let names = |words: &[&str]| words.iter().any(|word| cause.contains(word));
    let problem = if is_out_of_memory(&error) {
        out_of_memory(GPU_IS_FULL)
    } else if names(&["UNSUPPORTED_PTX_VERSION"]) {
        Problem::error(Code::UnsupportedDevice, "the GPU's driver is older than this build's CUDA")
            .hint(
                "update the driver, or build recipec with the CUDA version that `nvidia-smi` shows",
            )
    } else if names(&["CUDA_ERROR", "CUBLAS_STATUS", "CURAND_STATUS", "NCCL"]) {
        Problem::error(Code::DeviceFailed, with_faulty_kernel(cause)).hint(
            "test the GPU with `recipec doctor`; `--kernels portable` avoids recipec's own kernels",
        )
    } else {
        Problem::error(Code::Internal, format!("the engine failed: {error}"))
            .hint("please report this, with the plan")
    };
    problem.into()
}

/// A fault surfaces in whichever call comes later, and some libraries do not say what it was.
fn with_faulty_kernel(cause: String) -> String {
    #[cfg(feature = "cuda")]
    if let Some(fault) = recipec_ops::cuda::fault() {
        return fault;
    }
    cause
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_gpu_names_the_setting_to_lower() {
        for cause in [
            "DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")",
            "CublasError(CUBLAS_STATUS_ALLOC_FAILED)",
        ] {
            let told = diagnose(Error::msg(cause)).to_string();
            assert!(
                told.starts_with("error[out-of-memory]") && told.contains("`train.micro_batch`"),
                "{told}"
            );
        }
    }
}
