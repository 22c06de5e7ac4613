//! AdamW with clipping and parameter groups.

use candle_core::Tensor;
use recipec_model::Weights;
use recipec_ops::{AdamState, AdamStep, Kernels};
use recipec_plan::Result;
use recipec_plan::schema::Optimizer;

use crate::engine::compute;

const MOMENT_NAMES: [&str; 2] = ["first_moment", "second_moment"];

pub(crate) struct AdamW {
    settings: Optimizer,
    slots: Vec<Slot>,
}

/// One trained parameter.
struct Slot {
    weight: Tensor,
    grad: Tensor,
    /// With their names in a checkpoint.
    moments: [(String, Tensor); 2],
    lr_scale: f64,
    weight_decay: f64,
}

impl AdamW {
    /// `moment` gives the moment of some name for a weight.
    pub fn new(
        settings: &Optimizer,
        weights: &Weights,
        moment: impl Fn(&str, &Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut slots = Vec::new();
        for (spec, parameter) in weights.iter() {
            let Some(grad) = parameter.grad.clone() else { continue };
            let weight = parameter.value.clone();
            let [first, second] = MOMENT_NAMES.map(|kind| {
                let name = format!("{}.{kind}", spec.name);
                moment(&name, &weight).map(|tensor| (name, tensor))
            });
            let (lr_scale, weight_decay) = spec.lr_scale_and_decay(settings);
            slots.push(Slot { weight, grad, moments: [first?, second?], lr_scale, weight_decay });
        }
        Ok(Self { settings: settings.clone(), slots })
    }

    pub fn moments(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.slots
            .iter()
            .flat_map(|slot| &slot.moments)
            .map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn gradient_norm(&self, kernels: &dyn Kernels) -> Result<f64> {
        let squares = || self.slots.iter().map(|slot| kernels.squared_norm(&slot.grad)).sum();
        compute(squares).map(f64::sqrt)
    }

    /// Updates the weights and zeroes the gradients.
    pub fn update(
        &self,
        kernels: &dyn Kernels,
        step: u64,
        lr: f64,
        gradient_norm: f64,
    ) -> Result<()> {
        let Optimizer { betas, eps, clip, .. } = self.settings;
        // PyTorch adds the same small number.
        let gradient_scale = clip.map_or(1.0, |clip| (clip / (gradient_norm + 1e-6)).min(1.0));
        let update = |slot: &Slot| {
            let Slot { weight, grad, moments: [(_, first_moment), (_, second_moment)], .. } = slot;
            let (lr, weight_decay) = (lr * slot.lr_scale, slot.weight_decay);
            kernels.adamw(
                AdamState { weight, grad, first_moment, second_moment },
                &AdamStep { step, lr, betas, eps, weight_decay, gradient_scale },
            )
        };
        compute(|| self.slots.iter().try_for_each(update))
    }
}
