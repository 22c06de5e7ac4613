//! What training will cost, worked out from the description: memory, arithmetic and disk.

mod disk;
mod fit;
mod flops;
mod memory;

use std::iter::Sum;

use serde::{Deserialize, Serialize};

pub use self::disk::Disk;
pub use self::flops::Flops;
pub use self::memory::Memory;
use crate::schema::{DeviceCount, Model, Parallel, Precision, Shard, Train};
use crate::{Code, Problem};

/// How a plan is spread over devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Execution {
    pub ranks: usize,
    pub shard: Shard,
    pub precision: Precision,
}

/// What a sample, or a batch of them, sends through the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Load {
    /// The decoder's rows.
    pub tokens: u64,
    /// Those that reach the head.
    pub supervised: u64,
    /// The encoder's rows.
    pub source: u64,
    pub tiles: u64,
}

impl Load {
    pub fn of_text(tokens: u64) -> Self {
        Self { tokens, supervised: tokens, ..Self::default() }
    }

    /// Combines each count with the other's.
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            tokens: combine(self.tokens, other.tokens),
            supervised: combine(self.supervised, other.supervised),
            source: combine(self.source, other.source),
            tiles: combine(self.tiles, other.tiles),
        }
    }

    pub fn times(self, count: u64) -> Self {
        self.zip(self, |own, _| own.saturating_mul(count))
    }

    /// The tokens that are read, on both sides.
    pub fn length(self) -> u64 {
        self.tokens + self.source
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |sum, load| sum.zip(load, u64::saturating_add))
    }
}

/// A model on some devices. An `auto` shard stands for whatever needs the least memory.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub model: &'a Model,
    pub execution: Execution,
    pub on_gpu: bool,
    pub global_batch: usize,
    pub micro_batch: usize,
    pub recompute: bool,
    /// The heaviest micro-batch of so many samples.
    pub heaviest: &'a dyn Fn(usize) -> Load,
}

impl<'a> Job<'a> {
    /// On the devices that `parallel` names, or else on one.
    pub fn new(
        model: &'a Model,
        (train, parallel): (&Train, &Parallel),
        on_gpu: bool,
        heaviest: &'a dyn Fn(usize) -> Load,
    ) -> Self {
        let ranks = match parallel.devices {
            DeviceCount::Exactly(count) => count,
            DeviceCount::Auto(_) => 1,
        };
        let precision = match train.precision {
            Precision::Auto if on_gpu => Precision::Bf16,
            Precision::Auto => Precision::F32,
            chosen => chosen,
        };
        let Train { global_batch, micro_batch, recompute, .. } = *train;
        let execution = Execution { ranks, shard: parallel.shard, precision };
        Self { model, execution, on_gpu, global_batch, micro_batch, recompute, heaviest }
    }

    pub fn on_ranks(self, ranks: usize) -> Self {
        Self { execution: Execution { ranks, ..self.execution }, ..self }
    }

    fn sharded(self, shard: Shard) -> Self {
        Self { execution: Execution { shard, ..self.execution }, ..self }
    }

    /// The most samples that a device really has at once.
    pub fn samples_at_once(&self) -> usize {
        self.micro_batch.min(self.global_batch.div_ceil(self.execution.ranks))
    }
}

/// What `parallel.memory` says that one device has.
pub fn stated_memory(parallel: &Parallel) -> crate::Result<Option<f64>> {
    let unreadable = |text| {
        Problem::error(Code::InvalidValue, format!("`{text}` is not a size"))
            .at("parallel.memory")
            .hint("give a number and a unit, as in 80GiB or 24GB")
    };
    let bytes = |text: &String| parse_byte_size(text).ok_or_else(|| unreadable(text.clone()));
    Ok(parallel.memory.as_ref().map(bytes).transpose()?)
}

/// Reads a size such as `80GiB` or `24 GB`.
pub fn parse_byte_size(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
    let unit = match unit.trim().to_lowercase().as_str() {
        "b" => 1.0,
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        "kib" => 1024.0,
        "mib" => 1024_f64.powi(2),
        "gib" => 1024_f64.powi(3),
        "tib" => 1024_f64.powi(4),
        _ => return None,
    };
    number.trim().parse::<f64>().ok().filter(|&number| number > 0.0).map(|number| number * unit)
}
