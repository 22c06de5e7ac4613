//! The geometry and arguments that several kernels share.

use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Error, Result, Shape, Tensor, WithDType};
use recipec_plan::random::Key;

use super::{Argument, Driver, Launch, TunedGpu};
use crate::Dropout;

pub(super) const WARP: usize = 32;
pub(super) const THREADS: usize = 256;
/// The numbers that one thread takes, as in `kernels/numbers.cuh`.
pub(super) const PACK: usize = 8;
/// A pass needs the same few tables in every block.
const TABLES_KEPT: usize = 16;

pub(super) fn narrowed<T: TryFrom<usize>>(size: usize) -> Result<T> {
    size.try_into().map_err(|_| Error::msg(format!("a size of {size} is too large for a kernel")))
}

pub(super) fn int(size: usize) -> Result<Argument<'static>> {
    narrowed(size).map(Argument::Int)
}

pub(super) fn count(size: usize) -> Argument<'static> {
    Argument::Count(size as i64)
}

pub(super) fn input(tensor: &Tensor) -> Argument<'_> {
    Argument::In(Some(tensor))
}

pub(super) fn output(tensor: &Tensor) -> Argument<'_> {
    Argument::Out(Some(tensor))
}

/// The tables that were last sent to the device, with the latest first.
pub(super) struct Tables<T>(Mutex<Vec<(Vec<T>, Tensor)>>);

impl<T: WithDType> Tables<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn on_device(&self, driver: &impl Driver, values: &[T]) -> Result<Tensor> {
        let mut tables = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let table = match tables.iter().position(|(known, _)| known == values) {
            Some(place) => tables.remove(place),
            None => (values.to_vec(), driver.upload(values)?),
        };
        tables.truncate(TABLES_KEPT - 1);
        tables.insert(0, table);
        Ok(tables[0].1.clone())
    }
}

/// A `Dropout` whose keys are on the device.
pub(super) struct DeviceDropout<'a>(Option<(Tensor, &'a Dropout)>);

/// Candle has no unsigned 64-bit tensors. The bits are the same.
pub(super) fn signed(keys: &[Key]) -> Vec<i64> {
    keys.iter().map(|key| key.bits() as i64).collect()
}

impl DeviceDropout<'_> {
    /// `DROPOUT_PARAMETERS` of `kernels/random.cuh`.
    pub fn arguments(&self) -> [Argument<'_>; 4] {
        let (keys, site, threshold, scale) = match &self.0 {
            Some((keys, dropout)) => {
                (Some(keys), dropout.site.bits(), dropout.threshold, dropout.scale)
            }
            None => (None, 0, 0, 1.0),
        };
        [
            Argument::In(keys),
            Argument::Key(site),
            Argument::Unsigned(threshold),
            Argument::Float(scale),
        ]
    }
}

impl<D: Driver> TunedGpu<D> {
    pub(super) fn empty(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.driver.empty(shape.into(), self.dtype)
    }

    pub(super) fn empty_f32(&self, numbers: usize) -> Result<Tensor> {
        self.driver.empty(numbers.into(), DType::F32)
    }

    pub(super) fn table(&self, values: &[u32]) -> Result<Tensor> {
        self.indices.on_device(&self.driver, values)
    }

    pub(super) fn device_dropout<'a>(
        &self,
        dropout: Option<&'a Dropout>,
    ) -> Result<DeviceDropout<'a>> {
        let Some(dropout) = dropout else { return Ok(DeviceDropout(None)) };
        let keys = self.keys.on_device(&self.driver, &signed(&dropout.rows))?;
        Ok(DeviceDropout(Some((keys, dropout))))
    }

    pub(super) fn launch(
        &self,
        kernel: &str,
        [across, down]: [usize; 2],
        threads: usize,
        shared_bytes: usize,
        arguments: &[Argument],
    ) -> Result<()> {
        let blocks = [narrowed(across)?, narrowed(down)?];
        let threads = narrowed(threads)?;
        let shared_bytes = narrowed(shared_bytes)?;
        self.driver.launch(&Launch { kernel, blocks, threads, shared_bytes, arguments })
    }

    /// Launches at least `threads` threads that share no memory.
    pub(super) fn launch_threads(
        &self,
        kernel: &str,
        threads: usize,
        arguments: &[Argument],
    ) -> Result<()> {
        self.launch(kernel, [threads.div_ceil(THREADS), 1], THREADS, 0, arguments)
    }

    /// A thread for each pack of each row.
    pub(super) fn launch_packs(
        &self,
        kernel: &str,
        (rows, width): (usize, usize),
        arguments: &[Argument],
    ) -> Result<()> {
        self.launch_threads(kernel, rows * width.div_ceil(PACK), arguments)
    }
}
