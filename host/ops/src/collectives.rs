//! What ranks do together to a buffer that each of them has.

use candle_core::{DType, Device, Result, Tensor};

/// A buffer has as many equal parts as there are ranks, and each rank owns one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Every part becomes its sum over the ranks.
    AllReduce,
    /// A rank's own part becomes that sum. The others hold nothing of use.
    ReduceScatter,
    /// Every part becomes what its owner has.
    AllGather,
}

pub trait Collectives: Send + Sync {
    /// Begins after the work given to the device so far, and runs beside later work, which must
    /// leave the buffer alone. All ranks must start the same collectives in the same order.
    fn start(&self, collective: Collective, buffer: &Tensor) -> Result<Pending>;

    /// Whether the device has reached a collective that the other ranks have not completed, or
    /// why none will complete. Any thread may ask, while the one that started them is stuck.
    fn poll(&self) -> Result<bool> {
        Ok(false)
    }
}

#[must_use]
pub struct Pending(Box<dyn FnOnce() -> Result<()> + Send>);

impl Pending {
    pub fn new(wait: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self(Box::new(wait))
    }

    /// Work given to the device after this sees the result.
    pub fn wait(self) -> Result<()> {
        self.0()
    }
}

/// Runs each collective on numbers whose result is known, and returns one that got it wrong.
pub fn faulty_collective(
    collectives: &dyn Collectives,
    [rank, ranks]: [usize; 2],
    device: &Device,
    dtype: DType,
) -> Result<Option<Collective>> {
    const PART: usize = 1 << 12;
    // Whole numbers this small are exact in bf16.
    let number = |rank: usize, index: usize| ((index + 7 * rank) % 251) as f32;
    let mut faulty = None;
    for collective in [Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather] {
        let is_gather = collective == Collective::AllGather;
        let own = (0..ranks * PART).map(|index| number(rank, index));
        let buffer = Tensor::from_iter(own, &Device::Cpu)?;
        let buffer =
            buffer.to_dtype(if is_gather { dtype } else { DType::F32 })?.to_device(device)?;
        collectives.start(collective, &buffer)?.wait()?;
        let found = buffer.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        let expected = |index: usize| match is_gather {
            true => number(index / PART, index),
            false => (0..ranks).map(|rank| number(rank, index)).sum(),
        };
        let mut defined = match collective {
            Collective::ReduceScatter => rank * PART..(rank + 1) * PART,
            _ => 0..ranks * PART,
        };
        if defined.any(|index| found[index] != expected(index)) {
            faulty = Some(collective);
        }
    }
    Ok(faulty)
}
