//! The real driver, changed so that small tests reach what only large or broken runs do.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};
use recipec_ops::cuda::{self, CudaDriver};
use recipec_ops::gpu::{Driver, Gemm, Launch, Projection};

pub struct Altered {
    real: CudaDriver,
    /// A kernel that does nothing, as a broken one might.
    pub broken: &'static str,
}

impl Altered {
    pub fn new(dtype: DType) -> Self {
        Self { real: CudaDriver::new(&cuda::open(0).unwrap(), dtype).unwrap(), broken: "" }
    }
}

impl Driver for Altered {
    /// Small enough for the tests to need several chunks.
    const LOGITS_AT_ONCE: usize = 20_000;
    /// Some tests are on each side of it.
    const ENOUGH_BLOCKS: usize = 7;

    fn device(&self) -> &Device {
        self.real.device()
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        self.real.empty(shape, dtype)
    }

    fn upload<T: WithDType>(&self, values: &[T]) -> Result<Tensor> {
        self.real.upload(values)
    }

    fn copy(&self, target: &Tensor, source: &Tensor) -> Result<()> {
        self.real.copy(target, source)
    }

    fn zero(&self, target: &Tensor) -> Result<()> {
        self.real.zero(target)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        if launch.kernel == self.broken { Ok(()) } else { self.real.launch(launch) }
    }

    fn project(&self, projection: &Projection) -> Result<bool> {
        self.real.project(projection)
    }

    fn gemm(&self, gemm: &Gemm) -> Result<()> {
        self.real.gemm(gemm)
    }
}
