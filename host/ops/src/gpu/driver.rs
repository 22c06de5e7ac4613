//! The little that the GPU kernels ask of a device.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use crate::Stack;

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
    /// Fewer blocks of attention leave some of the GPU idle.
    const ENOUGH_BLOCKS: usize;

    fn device(&self) -> &Device;
    /// A tensor whose numbers are not yet defined.
    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor>;
    /// Copies numbers to the device without waiting for it.
    fn upload<T: WithDType>(&self, values: &[T]) -> Result<Tensor>;
    /// Both are contiguous, and alike in size and type.
    fn copy(&self, target: &Tensor, source: &Tensor) -> Result<()>;
    fn zero(&self, target: &Tensor) -> Result<()>;
    fn launch(&self, launch: &Launch) -> Result<()>;
    fn gemm(&self, gemm: &Gemm) -> Result<()>;

    /// Returns false, with nothing done, if the library has no kernel for it.
    fn project(&self, projection: &Projection) -> Result<bool>;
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
    /// Whether a parameter can take it, given its `KIND` in `kernels/entry.cuh`.
    pub fn fits(&self, kind: u8) -> bool {
        let points = |access: u8, tensor: Option<&Tensor>| match tensor.map(Tensor::dtype) {
            None => kind & 0xf0 == access,
            Some(DType::U32) => kind == access | 2,
            Some(DType::I64) => kind == access | 4,
            Some(DType::F32) => kind == access | 5,
            Some(DType::BF16) => kind == access | 6,
            Some(_) => false,
        };
        match *self {
            Self::In(tensor) => points(0x10, tensor),
            Self::Out(tensor) => points(0x20, tensor),
            Self::Int(_) => kind == 1,
            Self::Unsigned(_) => kind == 2,
            Self::Count(_) => kind == 3,
            Self::Key(_) => kind == 4,
            Self::Float(_) => kind == 5,
        }
    }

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
    /// Where among them it starts.
    pub offset: usize,
    /// From one stored column to the next.
    pub stride: i32,
    pub is_transposed: bool,
}

/// `x · weightᵀ + bias` for each weight, in bf16. All of it is aligned as a `Stack` is.
pub struct Projection<'a> {
    pub x: &'a Tensor,
    pub weights: Stack,
    pub biases: Option<Stack>,
    /// The results, one after another.
    pub out: &'a Tensor,
    /// If given, this gets the one result, and `out` its GELU in the form with tanh.
    pub before_gelu: Option<&'a Tensor>,
}
