//! Launches the kernels, and cuBLAS.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::{CudaModule, CudaStream, result};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{DType, Device, Error, Result, Shape, Tensor, WithDType};

use super::epilogues::Epilogues;
use super::kernel::Kernel;
use super::staging::Staging;
use super::{address, trace};
use crate::gpu::{Driver, Gemm, Launch, Operand, Projection};

pub struct CudaDriver {
    device: Device,
    stream: Arc<CudaStream>,
    blas: Arc<CudaBlas>,
    epilogues: Epilogues,
    module: Arc<CudaModule>,
    kernels: Mutex<HashMap<String, Kernel>>,
    last_started: u64,
    staging: Mutex<Staging>,
}

fn bytes_in(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

impl CudaDriver {
    pub fn new(device: &Device, dtype: DType) -> Result<Self> {
        let image: &[u8] = match dtype {
            DType::BF16 => include_bytes!(concat!(env!("OUT_DIR"), "/bf16.fatbin")),
            _ => include_bytes!(concat!(env!("OUT_DIR"), "/f32.fatbin")),
        };
        let cuda = device.as_cuda_device()?;
        let stream = cuda.cuda_stream();
        Ok(Self {
            device: device.clone(),
            module: stream.context().load_module(Ptx::from_binary(image.to_vec())).w()?,
            last_started: trace::begin(&stream)?,
            stream,
            blas: cuda.cublas_handle(),
            epilogues: Epilogues::new(&cuda.cuda_stream())?,
            kernels: Mutex::default(),
            staging: Mutex::default(),
        })
    }
}

impl Driver for CudaDriver {
    const LOGITS_AT_ONCE: usize = 1 << 27;
    /// Two for each multiprocessor of an H100.
    const ENOUGH_BLOCKS: usize = 2 * 132;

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

    fn copy(&self, target: &Tensor, source: &Tensor) -> Result<()> {
        if (target.shape(), target.dtype()) != (source.shape(), source.dtype()) {
            candle_core::bail!("{source:?} cannot be copied to {target:?}");
        }
        self.stream.context().bind_to_thread().w()?;
        let to = address(target)? as u64;
        let from = address(source)? as u64;
        // SAFETY: both have this many bytes.
        unsafe { result::memcpy_dtod_async(to, from, bytes_in(source), self.stream.cu_stream()) }
            .w()
    }

    fn zero(&self, target: &Tensor) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        let start = address(target)? as u64;
        // SAFETY: it has this many bytes.
        unsafe { result::memset_d8_async(start, 0, bytes_in(target), self.stream.cu_stream()) }.w()
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        let (name, stream) = (launch.kernel, &self.stream);
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        let launched = match kernels.get_mut(name) {
            Some(kernel) => kernel.launch(launch, self.last_started, stream),
            None => Kernel::load(&self.module, name, stream).and_then(|kernel| {
                let kernel = kernels.entry(name.to_owned()).or_insert(kernel);
                kernel.launch(launch, self.last_started, stream)
            }),
        };
        launched.map_err(|error| Error::msg(format!("cannot launch `{name}`: {error}")))
    }

    fn project(&self, projection: &Projection) -> Result<bool> {
        self.epilogues
            .project(projection, &self.stream, |words| self.empty(words.into(), DType::U32))
    }

    fn gemm(&self, gemm: &Gemm) -> Result<()> {
        use cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use cublas::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
        let Gemm { sizes: [m, n, k], a, b, c, accumulates } = *gemm;
        let operation = |x: Operand| if x.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let kind =
            |x: Operand| if x.numbers.dtype() == DType::BF16 { CUDA_R_16BF } else { CUDA_R_32F };
        let start = |x: Operand| {
            address(x.numbers)
                .map(|first| first.wrapping_byte_add(x.offset * x.numbers.dtype().size_in_bytes()))
        };
        let (alpha, beta) = (1_f32, f32::from(accumulates));
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: `gpu::matmul` takes the sizes and strides from the tensors.
        unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(),
                operation(a),
                operation(b),
                m,
                n,
                k,
                (&raw const alpha).cast(),
                start(a)?,
                kind(a),
                a.stride,
                start(b)?,
                kind(b),
                b.stride,
                (&raw const beta).cast(),
                start(c)?,
                kind(c),
                c.stride,
                cublas::sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublas::sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }
}
