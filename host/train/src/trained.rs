//! A model on a device, ready for use.

use recipec_model::{KvCache, Network, Resident, Weights};
use recipec_ops::{Backend, Parameter};
use recipec_plan::schema::Model;
use recipec_plan::{Problems, Result};

use crate::compact::{compacted, takes_compact_weights};
use crate::compute::infer;
use crate::generate::Predictor;
use crate::starting_weights::StartingWeights;
use crate::{Generator, Hardware, Stored};

pub struct Trained {
    pub stored: Stored,
    pub(crate) backend: Backend,
    pub(crate) network: Network,
}

pub(crate) fn on_one_device(
    model: &Model,
    source: &StartingWeights,
    backend: &Backend,
) -> Result<Network> {
    let weights = Weights::new(model, |spec| {
        let mut value = source.load(spec)?;
        let dtype = if spec.nf4.is_some() { value.dtype() } else { backend.dtype() };
        if spec.is_plain_matrix() && takes_compact_weights(backend) {
            value = compacted(backend, value)?;
        } else if !spec.is_buffer {
            value = infer(|| value.to_dtype(dtype)?.to_device(backend.device()))?;
        }
        Ok::<_, Problems>(Parameter { value, grad: None })
    })?
    .computing_in(backend.dtype());
    infer(|| Network::new(model, &weights))
}

impl Trained {
    pub fn load(stored: Stored, hardware: &Hardware, problems: &mut Problems) -> Result<Self> {
        let backend = hardware.open_one(&stored.plan, problems)?;
        let network = on_one_device(&stored.plan.model, &stored.weights, &backend)?;
        Ok(Self { stored, backend, network })
    }

    pub fn generator(&self) -> Result<Generator<'_>> {
        let Self { stored, backend, network } = self;
        let next_logits = Box::new(|sequences: &[usize], pieces, cache: &mut KvCache| {
            infer(|| network.next_logits(backend, &Resident, (sequences, pieces), cache))
        });
        Generator::new(
            &stored.plan,
            &stored.codec,
            Predictor { graph: network.graph(), backend, next_logits },
        )
    }
}
