//! The little that the GPU kernels ask of a device. CUDA provides it, and so does the emulator
//! that the tests run the same kernels on.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

/// A GPU, as its driver describes it.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// Unique among all machines.
    pub id: String,
    pub capability: [i32; 2],
    pub memory_bytes: usize,
}

pub trait Driver: Send + Sync + 'static {
    /// The most logits to hold at once.
    const LOGITS_AT_ONCE: usize;

    fn device(&self) -> &Device;
    /// A tensor whose numbers are not yet defined.
    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor>;
    /// Copies numbers to the device without waiting for it.
    fn upload<T: WithDType>(&self, values: &[T]) -> Result<Tensor>;
    fn launch(&self, launch: &Launch) -> Result<()>;
    fn gemm(&self, gemm: &Gemm) -> Result<()>;
}

/// One call of a kernel in `kernels/`.
pub struct Launch<'a> {
    pub kernel: &'a str,
    pub blocks: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    pub arguments: &'a [Argument<'a>],
}

#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// A pointer to a contiguous tensor that the kernel only reads, or null.
    In(Option<&'a Tensor>),
    /// The same for one that it writes to.
    Out(Option<&'a Tensor>),
    Int(i32),
    Unsigned(u32),
    Count(i64),
    Key(u64),
    Float(f32),
}

impl Argument<'_> {
    /// The argument in the low bytes of a word, which is where a little-endian kernel reads it.
    pub fn word(&self, address: impl FnOnce(&Tensor) -> Result<u64>) -> Result<u64> {
        Ok(match *self {
            Self::In(tensor) | Self::Out(tensor) => tensor.map_or(Ok(0), address)?,
            Self::Int(number) => number.cast_unsigned().into(),
            Self::Unsigned(number) => number.into(),
            Self::Count(number) => number.cast_unsigned(),
            Self::Key(number) => number,
            Self::Float(number) => number.to_bits().into(),
        })
    }
}

/// `c = op(a) × op(b)`, in the terms of BLAS: matrices lie column by column, and sums are in f32.
pub struct Gemm<'a> {
    /// The rows of `c`, its columns, and the length of each sum.
    pub sizes: [i32; 3],
    pub a: Operand<'a>,
    pub b: Operand<'a>,
    pub c: Operand<'a>,
    /// Whether the product is added to `c`.
    pub accumulates: bool,
}

#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub numbers: &'a Tensor,
    /// From one stored column to the next.
    pub stride: i32,
    pub is_transposed: bool,
}
