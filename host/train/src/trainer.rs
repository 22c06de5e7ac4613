//! A model with its optimizer: gradients, updates and measurements.

use candle_core::Tensor;
use recipec_data::{Environment, Prepared, Sample};
use recipec_model::{Learning, Network, Weights};
use recipec_ops::Kernels;
use recipec_plan::random::Key;
use recipec_plan::schema::Train;
use recipec_plan::{Plan, Result};

use crate::checkpoint::Checkpoint;
use crate::engine::compute;
use crate::optimizer::AdamW;
use crate::{Generator, KernelChoice, evaluate, starting_weights};

pub struct Trainer {
    settings: Train,
    kernels: &'static dyn Kernels,
    weights: Weights,
    network: Network,
    pub(crate) optimizer: AdamW,
}

impl Trainer {
    pub fn fresh(
        prepared: &Prepared,
        kernels: KernelChoice,
        environment: Environment,
    ) -> Result<Self> {
        let weights = starting_weights::load(&prepared.plan, &prepared.inputs, None, environment)?;
        Self::starting_from(&prepared.plan, kernels, weights)
    }

    /// Starts with given weights and an optimizer that has seen nothing.
    pub fn starting_from(plan: &Plan, kernels: KernelChoice, weights: Weights) -> Result<Self> {
        Self::new(plan, kernels, weights, |_, weight| compute(|| weight.zeros_like()))
    }

    pub(crate) fn restored(
        prepared: &Prepared,
        kernels: KernelChoice,
        checkpoint: &Checkpoint,
        environment: Environment,
    ) -> Result<Self> {
        let Prepared { plan, inputs, .. } = prepared;
        let (weights, moments) =
            (checkpoint.weights(plan, inputs, environment)?, checkpoint.moments()?);
        Self::new(plan, kernels, weights, |name, weight| moments.load(name, weight.dims()))
    }

    fn new(
        plan: &Plan,
        kernels: KernelChoice,
        weights: Weights,
        moment: impl Fn(&str, &Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let weights = compute(|| weights.trainable())?;
        Ok(Self {
            settings: plan.train.clone(),
            kernels: kernels.kernels(),
            network: compute(|| Network::new(&plan.model, &weights))?,
            optimizer: AdamW::new(&plan.optimizer, &weights, moment)?,
            weights,
        })
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Accumulates the gradient of a global batch with `supervised` tokens in all. Returns its
    /// loss, the mean over those tokens, and the gradient's norm.
    ///
    /// The micro-batches come one at a time, because a whole batch of pictures may not fit in memory.
    pub fn backward(
        &self,
        micro_batches: impl Iterator<Item = Result<Vec<Sample>>>,
        supervised: u64,
        step: u64,
    ) -> Result<(f64, f64)> {
        let Train { seed, label_smoothing, recompute, .. } = self.settings;
        let (gradient_scale, label_smoothing) =
            ((supervised as f64).recip() as f32, label_smoothing as f32);
        let step_key = Key::new(seed).named("dropout").with(step);
        let mut sample_keys = (0..).map(|sample| step_key.with(sample));
        let mut total = 0.0;
        for samples in micro_batches {
            let samples = samples?;
            let keys: Vec<_> = sample_keys.by_ref().take(samples.len()).collect();
            let learning = Learning { keys: &keys, gradient_scale, label_smoothing, recompute };
            total += compute(|| self.network.loss(self.kernels, &samples, Some(learning)))?;
        }
        Ok((total / supervised as f64, self.optimizer.gradient_norm(self.kernels)?))
    }

    /// Clips and applies the accumulated gradient, and clears it.
    pub fn update(&self, step: u64, lr: f64, gradient_norm: f64) -> Result<()> {
        self.optimizer.update(self.kernels, step, lr, gradient_norm)
    }

    pub(crate) fn mean_loss(
        &self,
        samples: impl Iterator<Item = Result<Sample>>,
    ) -> Result<Option<f64>> {
        evaluate::mean_loss(&self.network, self.kernels, &self.settings, samples)
    }

    pub(crate) fn generator<'a>(&'a self, prepared: &'a Prepared) -> Result<Generator<'a>> {
        Generator::new(&prepared.plan, prepared.dataset.codec(), &self.network, self.kernels)
    }

    pub(crate) fn weights_are_finite(&self) -> Result<bool> {
        let squares =
            self.weights.iter().map(|(_, parameter)| self.kernels.squared_norm(&parameter.value));
        compute(|| squares.sum()).map(f64::is_finite)
    }
}
