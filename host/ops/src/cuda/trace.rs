//! Which kernel the GPU started last, in the host's memory, where it outlasts a fault.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaStream, result, sys};

/// Of the GPU that was opened last. A command works on one at a time.
static LAST_STARTED: Mutex<Option<(Arc<CudaStream>, &AtomicU32)>> = Mutex::new(None);
/// By number.
static KERNELS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The address at which kernels are to leave their numbers.
pub(super) fn begin(stream: &Arc<CudaStream>) -> Result<u64> {
    stream.context().bind_to_thread().w()?;
    let mut address = 0;
    // SAFETY: pinned memory is aligned, and this word is never freed.
    let word = unsafe {
        let word = result::malloc_host(size_of::<u32>(), sys::CU_MEMHOSTALLOC_DEVICEMAP).w()?;
        sys::cuMemHostGetDevicePointer_v2(&mut address, word, 0).result().w()?;
        AtomicU32::from_ptr(word.cast())
    };
    word.store(u32::MAX, Relaxed);
    *LAST_STARTED.lock().unwrap_or_else(PoisonError::into_inner) = Some((stream.clone(), word));
    Ok(address)
}

pub(super) fn number_for(kernel: &str) -> u64 {
    let mut kernels = KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
    kernels.push(kernel.to_owned());
    kernels.len() as u64 - 1
}

/// What has stopped the GPU, if anything has. It does not wait.
pub fn fault() -> Option<String> {
    use sys::CUresult::{CUDA_ERROR_NOT_READY, CUDA_SUCCESS};
    let (stream, word) = LAST_STARTED.lock().ok()?.clone()?;
    // SAFETY: the context and the stream live as long as `stream`.
    let status = unsafe {
        _ = sys::cuCtxSetCurrent(stream.context().cu_ctx());
        sys::cuStreamQuery(stream.cu_stream())
    };
    // Nothing starts after a fault.
    let kernel = KERNELS.lock().ok()?.get(word.load(Relaxed) as usize)?.clone();
    (![CUDA_SUCCESS, CUDA_ERROR_NOT_READY].contains(&status)).then(|| {
        format!("{status:?} in the kernel `{kernel}`, or in a library's call right after it")
    })
}
