//! Products by cuBLASLt, which adds a bias and applies GELU as it writes the result.

use std::ffi::c_void;
use std::ptr::null_mut;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublaslt::result::{self, CublasError};
use candle_core::cuda::cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute,
    cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
};
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::{Error, Result, Tensor};

use super::address;
use crate::gpu::Projection;

/// What NVIDIA recommends for an H100.
const WORKSPACE_BYTES: u64 = 32 << 20;
const ALIGNED_BYTES: u32 = 16;
const TRANSPOSED: i32 = 1;

/// The library's handle, which is never closed: after a fault that would fail.
pub(super) struct Epilogues(usize);

/// A descriptor, and how to destroy it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Outcome);
type Outcome = std::result::Result<(), CublasError>;

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it was created with this function's counterpart, and is destroyed once.
        _ = unsafe { (self.1)(self.0) };
    }
}

impl<T> Owned<T> {
    /// `value` must have the type that the attribute is documented with.
    fn set<Name, Value>(
        &self,
        setter: unsafe fn(*mut T, Name, *const c_void, usize) -> Outcome,
        name: Name,
        value: Value,
    ) -> Result<()> {
        // SAFETY: the descriptor lives, and the library copies the value's bytes.
        unsafe { setter(self.0, name, (&raw const value).cast(), size_of::<Value>()) }
            .map_err(wrapped)
    }
}

fn wrapped(error: CublasError) -> Error {
    Error::msg(format!("{error:?}"))
}

/// `count` matrices in bf16, each of which lies column by column.
fn layout(
    [rows, columns]: [usize; 2],
    count: usize,
    stride: usize,
) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let created = result::create_matrix_layout(
        sys::cudaDataType::CUDA_R_16BF,
        rows as u64,
        columns as u64,
        rows as i64,
    );
    let layout = Owned(created.map_err(wrapped)?, result::destroy_matrix_layout);
    let setter = result::set_matrix_layout_attribute;
    layout.set(setter, LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count as i32)?;
    layout.set(
        setter,
        LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        stride as i64,
    )?;
    Ok(layout)
}

fn operation(
    Projection { weights, biases, before_gelu, .. }: &Projection,
) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    use sys::cublasLtEpilogue_t as Epilogue;
    let created = result::create_matmul_desc(
        sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
        sys::cudaDataType::CUDA_R_32F,
    );
    let (own, setter) = (
        Owned(created.map_err(wrapped)?, result::destroy_matmul_desc),
        result::set_matmul_desc_attribute,
    );
    let epilogue = match (biases, before_gelu) {
        (None, None) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
        (Some(_), None) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
        (None, Some(_)) => Epilogue::CUBLASLT_EPILOGUE_GELU_AUX,
        (Some(_), Some(_)) => Epilogue::CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
    };
    own.set(setter, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSED)?;
    own.set(setter, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
    if let Some(biases) = biases {
        own.set(setter, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(&biases.first)?)?;
        own.set(setter, Attribute::CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, biases.stride as i64)?;
    }
    if let Some(inner) = before_gelu {
        own.set(setter, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, address(inner)?)?;
        own.set(
            setter,
            Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
            weights.first.dim(0)? as i64,
        )?;
    }
    Ok(own)
}

fn preference() -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    let own = Owned(result::create_matmul_pref().map_err(wrapped)?, result::destroy_matmul_pref);
    let setter = result::set_matmul_pref_attribute;
    // The other schemes add up the parts of a split product in bf16.
    let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    own.set(setter, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32 as u32)?;
    own.set(setter, Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES)?;
    for operand in [
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    ] {
        own.set(setter, operand, ALIGNED_BYTES)?;
    }
    Ok(own)
}

impl Epilogues {
    pub fn new(stream: &CudaStream) -> Result<Self> {
        stream.context().bind_to_thread().w()?;
        result::create_handle().map(|handle| Self(handle as usize)).map_err(wrapped)
    }

    /// As `Driver::project`. `allocate` gives a workspace of so many words.
    pub fn project(
        &self,
        projection: &Projection,
        stream: &CudaStream,
        allocate: impl FnOnce(usize) -> Result<Tensor>,
    ) -> Result<bool> {
        let Projection { x, weights, out, .. } = projection;
        let ((outputs, inputs), rows, count) = (weights.first.dims2()?, x.dim(0)?, weights.count);
        stream.context().bind_to_thread().w()?;
        let a = layout([inputs, outputs], count, weights.stride)?;
        let b = layout([inputs, rows], count, 0)?;
        let c = layout([outputs, rows], count, outputs * rows)?;
        let (handle, operation, preference) =
            (self.0 as sys::cublasLtHandle_t, operation(projection)?, preference()?);
        // SAFETY: all of the descriptors live.
        let found = unsafe {
            result::get_matmul_algo_heuristic(handle, operation.0, a.0, b.0, c.0, c.0, preference.0)
        };
        let Ok(found) = found else { return Ok(false) };
        let words = found.workspaceSize.div_ceil(size_of::<u32>());
        let workspace = (words > 0).then(|| allocate(words)).transpose()?;
        let (alpha, beta, out) = (1_f32, 0_f32, address(out)?);
        // SAFETY: the layouts are those of the tensors, and the workspace is as large as was asked.
        unsafe {
            result::matmul(
                handle,
                operation.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                address(&weights.first)?,
                a.0,
                address(x)?,
                b.0,
                out,
                c.0,
                out,
                c.0,
                &raw const found.algo,
                workspace.as_ref().map_or(Ok(null_mut()), address)?,
                found.workspaceSize,
                stream.cu_stream().cast(),
            )
        }
        .map_err(wrapped)?;
        Ok(true)
    }
}
