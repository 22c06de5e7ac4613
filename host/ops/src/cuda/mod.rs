//! The calls into CUDA and its libraries. It decides nothing: it passes on what `gpu` has worked out.
#![allow(unsafe_code)]

mod driver;
mod epilogues;
mod kernel;
#[cfg(feature = "nccl")]
pub mod nccl;
mod staging;
mod trace;

use std::ffi::c_void;

use candle_core::cuda::cudarc::cublas::{CudaBlas, sys as cublas};
use candle_core::cuda::cudarc::driver::{CudaContext, DevicePtr, result, sys};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{DType, Device, Error, Result, Storage, Tensor};

pub use self::driver::CudaDriver;
pub use self::trace::fault;
use crate::gpu::Gpu;
use crate::{Backend, gpu};

/// The visible GPUs. It makes no context, so it takes none of their memory.
pub fn gpus() -> Result<Vec<Gpu>> {
    use sys::CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
    };
    let describe = |number| {
        let device = result::device::get(number)?;
        // SAFETY: the driver has just given out this device.
        let (major, minor, memory_bytes) = unsafe {
            (
                result::device::get_attribute(device, MAJOR)?,
                result::device::get_attribute(device, MINOR)?,
                result::device::total_mem(device)?,
            )
        };
        let id = result::device::get_uuid(device)?.bytes.map(|byte| format!("{byte:02x}")).concat();
        Ok(Gpu {
            name: result::device::get_name(device)?,
            id,
            capability: [major, minor],
            memory_bytes,
        })
    };
    let all = CudaContext::device_count().and_then(|count| (0..count).map(describe).collect());
    all.map_err(|error: result::DriverError| Error::msg(format!("{:?}", error.0)))
}

/// What a new context leaves free on a GPU, which other processes may be using.
pub fn free_memory(number: usize) -> Result<usize> {
    match CudaContext::new(number).and_then(|context| context.mem_get_info()) {
        Ok((free, _)) => Ok(free),
        Err(result::DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(0),
        Err(error) => Err(error).w(),
    }
}

/// The name and version of each library in use.
pub fn libraries() -> Vec<(&'static str, String)> {
    let (mut driver, mut blas) = (0, 0);
    // SAFETY: both only write a number, and cuBLAS documents that it needs no handle for it.
    unsafe {
        _ = sys::cuDriverGetVersion(&mut driver);
        _ = cublas::cublasGetVersion_v2(std::ptr::null_mut(), &mut blas);
    }
    let toolkit = |version: i32| format!("{}.{}", version / 1000, version % 1000 / 10);
    let library =
        |version: i32| format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
    vec![
        ("built for CUDA", toolkit(sys::CUDA_VERSION as i32)),
        ("driver's CUDA", toolkit(driver)),
        ("cuBLAS", library(blas)),
        #[cfg(feature = "nccl")]
        ("NCCL", library(nccl::version())),
    ]
}

/// One GPU, on which all work goes through one stream.
pub fn open(number: usize) -> Result<Device> {
    let device = Device::new_cuda_with_stream(number)?;
    // After a fault, closing cuBLAS or cuRAND fails, and cudarc's panic would hide the reason.
    std::mem::forget(device.clone());
    let cuda = device.as_cuda_device()?;
    // SAFETY: only NCCL uses a second stream, and `nccl` orders the two itself.
    unsafe { cuda.disable_event_tracking() };
    let stream = cuda.cuda_stream();
    let context = stream.context();
    // Tensors are freed on whichever of these threads drops them.
    rayon::broadcast(|_| context.bind_to_thread()).into_iter().try_for_each(WrapErr::w)?;
    keep_freed_memory(context)?;
    sum_in_f32(&cuda.cublas_handle())?;
    Ok(device)
}

pub fn backend(number: usize, dtype: DType, is_tuned: bool) -> Result<Backend> {
    let device = open(number)?;
    Ok(match is_tuned {
        true => gpu::backend(CudaDriver::new(&device, dtype)?, dtype),
        false => Backend::portable(device, dtype),
    })
}

/// By default the pool gives its memory back at each wait, and every step would map it anew.
fn keep_freed_memory(context: &CudaContext) -> Result<()> {
    if !context.has_async_alloc() {
        return Ok(());
    }
    let mut threshold = u64::MAX;
    // SAFETY: the device is the context's own, and this attribute is a 64-bit number.
    unsafe {
        let pool = result::device::get_default_mem_pool(context.cu_device()).w()?;
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast()).w()
    }
}

/// Otherwise cuBLAS may add up the parts of a split product in bf16.
fn sum_in_f32(blas: &CudaBlas) -> Result<()> {
    let mode = cublas::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle lives as long as `blas`.
    unsafe { cublas::cublasSetMathMode(*blas.handle(), mode) }.result().w()
}

/// Where a tensor's numbers start. Memory is freed in the stream's order, so work that is queued
/// while the tensor lives may use the address.
fn address(tensor: &Tensor) -> Result<*mut c_void> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous()) else {
        candle_core::bail!("a GPU kernel needs contiguous tensors on the GPU")
    };
    let stream = storage.device.cuda_stream();
    let base = match &storage.slice {
        CudaStorageSlice::F32(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::BF16(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::U32(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::I64(slice) => slice.device_ptr(&stream).0,
        _ => candle_core::bail!("no GPU kernel takes {:?}", tensor.dtype()),
    };
    Ok((base as usize + layout.start_offset() * tensor.dtype().size_in_bytes()) as *mut c_void)
}
