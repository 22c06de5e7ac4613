//! A device and a precision, with the kernels that each op uses there.

use std::sync::Arc;

use candle_core::{DType, Device, Error};

use recipec_graph::Need;

use crate::profile::{Timed, Timings};
use crate::rounded::Rounded;
use crate::{Kernels, Portable, TunedCpu};

/// Kernels that are checked, and replaced, together: a forward pass with its backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Copy,
    Dequantize,
    Linear,
    Norm,
    Activation,
    Add,
    Scaling,
    Dropout,
    Embedding,
    Rotation,
    Attention,
    Convolution,
    Recurrence,
    Experts,
    HeadLoss,
    Optimizer,
}

impl Op {
    pub fn of(need: &Need) -> Self {
        match need {
            Need::Copy { .. } => Self::Copy,
            Need::Linear { .. } => Self::Linear,
            Need::Norm { .. } => Self::Norm,
            Need::Activation { .. } | Need::Clamp => Self::Activation,
            Need::Add { .. } => Self::Add,
            Need::Scaling { .. } => Self::Scaling,
            Need::Dropout { .. } => Self::Dropout,
            Need::Embedding { .. } => Self::Embedding,
            Need::Rotation { .. } => Self::Rotation,
            Need::Attention { .. } => Self::Attention,
            Need::Convolution { .. } => Self::Convolution,
            Need::Recurrence(_) => Self::Recurrence,
            Need::Experts { .. } => Self::Experts,
            Need::Nf4(_) => Self::Dequantize,
            Need::HeadLoss { .. } | Need::Divergence { .. } => Self::HeadLoss,
            Need::Optimizer { .. } | Need::Adam8bit { .. } | Need::Muon { .. } => Self::Optimizer,
        }
    }
}

#[derive(Clone)]
pub struct Backend {
    device: Device,
    dtype: DType,
    portable: Arc<dyn Kernels>,
    tuned: Option<Arc<dyn Kernels>>,
    replaced: Vec<Op>,
}

pub(crate) fn in_precision(kernels: impl Kernels + 'static, dtype: DType) -> Arc<dyn Kernels> {
    if dtype == DType::F32 { Arc::new(kernels) } else { Arc::new(Rounded(kernels)) }
}

impl Backend {
    /// `dtype` is that of activations and weights: f32 or bf16.
    pub fn portable(device: Device, dtype: DType) -> Self {
        let portable = in_precision(Portable, dtype);
        Self { device, dtype, portable, tuned: None, replaced: Vec::new() }
    }

    pub fn tuned_cpu(dtype: DType) -> Self {
        Self::portable(Device::Cpu, dtype).with_tuned(Arc::new(TunedCpu(dtype)))
    }

    pub(crate) fn with_tuned(self, tuned: Arc<dyn Kernels>) -> Self {
        Self { tuned: Some(tuned), ..self }
    }

    /// The same, with every kernel entering its time in `timings`.
    pub fn timed(self, timings: &Timings) -> Self {
        let timed = |inner| -> Arc<dyn Kernels> {
            Arc::new(Timed { inner, device: self.device.clone(), timings: timings.clone() })
        };
        Self {
            portable: timed(self.portable.clone()),
            tuned: self.tuned.clone().map(timed),
            ..self
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn is_tuned(&self, op: Op) -> bool {
        self.tuned.is_some() && !self.replaced.contains(&op)
    }

    pub fn use_portable(&mut self, op: Op) {
        self.replaced.push(op);
    }

    pub fn kernels(&self, op: Op) -> &dyn Kernels {
        self.tuned.as_deref().filter(|_| self.is_tuned(op)).unwrap_or(&*self.portable)
    }
}

/// Candle keeps the GPU libraries' errors only as text.
pub fn is_out_of_memory(error: &Error) -> bool {
    let text = error.to_string();
    ["OUT_OF_MEMORY", "_ALLOC_FAILED", "_ALLOCATION_FAILED"].iter().any(|name| text.contains(name))
}
