//! Launches the kernels, and cuBLAS.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::{CudaFunction, CudaModule, CudaStream, result, sys};
use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use super::address;
use super::staging::Staging;
use crate::gpu::{Argument, Driver, Gemm, Launch, Operand};

pub(super) struct CudaDriver {
    device: Device,
    stream: Arc<CudaStream>,
    blas: Arc<CudaBlas>,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<String, CudaFunction>>,
    staging: Mutex<Staging>,
}

impl CudaDriver {
    pub fn new(device: &Device, dtype: DType) -> Result<Self> {
        let ptx = match dtype {
            DType::BF16 => include_str!(concat!(env!("OUT_DIR"), "/bf16.ptx")),
            _ => include_str!(concat!(env!("OUT_DIR"), "/f32.ptx")),
        };
        let cuda = device.as_cuda_device()?;
        let stream = cuda.cuda_stream();
        Ok(Self {
            device: device.clone(),
            module: stream.context().load_module(ptx.into()).w()?,
            stream,
            blas: cuda.cublas_handle(),
            functions: Mutex::default(),
            staging: Mutex::default(),
        })
    }

    fn function(&self, launch: &Launch) -> Result<sys::CUfunction> {
        /// What a kernel gets without asking. One that needs more always needs the same.
        const USUAL_SHARED_BYTES: u32 = 48 << 10;
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if !functions.contains_key(launch.kernel) {
            let function = self.module.load_function(launch.kernel).w()?;
            if launch.shared_bytes > USUAL_SHARED_BYTES {
                let limit =
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                function.set_attribute(limit, launch.shared_bytes as i32).w()?;
            }
            functions.insert(launch.kernel.to_owned(), function);
        }
        Ok(functions[launch.kernel].cu_function())
    }
}

impl Driver for CudaDriver {
    const LOGITS_AT_ONCE: usize = 1 << 28;

    fn device(&self) -> &Device {
        &self.device
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        // SAFETY: every pattern of bits is a number.
        unsafe { Tensor::empty(shape, dtype, &self.device) }
    }

    fn upload<T: WithDType>(&self, values: &[T]) -> Result<Tensor> {
        let tensor = self.empty(values.len().into(), T::DTYPE)?;
        let mut staging = self.staging.lock().unwrap_or_else(PoisonError::into_inner);
        staging.upload(values, &tensor, &self.stream)?;
        Ok(tensor)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        let word = |argument: &Argument| argument.word(|tensor| Ok(address(tensor)? as u64));
        let mut words = launch.arguments.iter().map(word).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<*mut c_void> =
            words.iter_mut().map(|word| (&raw mut *word).cast()).collect();
        let Launch { blocks: [across, down], threads, shared_bytes, .. } = *launch;
        let (function, stream) = (self.function(launch)?, self.stream.cu_stream());
        // SAFETY: the emulator's tests check these same arguments against each kernel's signature,
        // and the kernels' accesses against the tensors' bounds.
        unsafe {
            result::launch_kernel(
                function,
                (across, down, 1),
                (threads, 1, 1),
                shared_bytes,
                stream,
                &mut pointers,
            )
        }
        .w()
    }

    fn gemm(&self, gemm: &Gemm) -> Result<()> {
        use cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use cublas::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
        let Gemm { sizes: [m, n, k], a, b, c, accumulates } = *gemm;
        let operation = |x: Operand| if x.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let kind =
            |x: Operand| if x.numbers.dtype() == DType::BF16 { CUDA_R_16BF } else { CUDA_R_32F };
        let (alpha, beta) = (1_f32, f32::from(accumulates));
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the emulator's tests check these same sizes and strides against the tensors.
        unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(),
                operation(a),
                operation(b),
                m,
                n,
                k,
                (&raw const alpha).cast(),
                address(a.numbers)?,
                kind(a),
                a.stride,
                address(b.numbers)?,
                kind(b),
                b.stride,
                (&raw const beta).cast(),
                address(c.numbers)?,
                kind(c),
                c.stride,
                cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }
}
