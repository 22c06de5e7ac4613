//! A model with its optimizer: gradients, updates and measurements.

use candle_core::Tensor;
use recipec_data::Sample;
use recipec_model::{Decoder, Learning, Sequence, Weights, initial_value};
use recipec_ops::Kernels;
use recipec_plan::random::Key;
use recipec_plan::schema::Train;
use recipec_plan::{Plan, Result};

use crate::KernelChoice;
use crate::checkpoint::Checkpoint;
use crate::engine::compute;
use crate::optimizer::AdamW;

pub struct Trainer {
    settings: Train,
    kernels: &'static dyn Kernels,
    weights: Weights,
    decoder: Decoder,
    pub(crate) optimizer: AdamW,
}

impl Trainer {
    pub fn fresh(plan: &Plan, kernels: KernelChoice) -> Result<Self> {
        let weights =
            Weights::new(&plan.model, |spec| compute(|| initial_value(spec, plan.train.seed)))?;
        Self::starting_from(plan, kernels, weights)
    }

    /// Starts with given weights and an optimizer that has seen nothing.
    pub fn starting_from(plan: &Plan, kernels: KernelChoice, weights: Weights) -> Result<Self> {
        Self::new(plan, kernels, weights, |_, weight| compute(|| weight.zeros_like()))
    }

    pub(crate) fn restored(
        plan: &Plan,
        kernels: KernelChoice,
        checkpoint: &Checkpoint,
    ) -> Result<Self> {
        let (weights, moments) = (checkpoint.weights(plan)?, checkpoint.moments()?);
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
            decoder: compute(|| Decoder::new(&plan.model.decoder, &weights))?,
            optimizer: AdamW::new(&plan.optimizer, &weights, moment)?,
            weights,
        })
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Accumulates the gradient of a global batch. Returns its loss, the mean over all its
    /// supervised tokens, and the gradient's norm.
    pub fn backward(&self, batch: &[Sample], step: u64) -> Result<(f64, f64)> {
        let Train { seed, micro_batch, label_smoothing, recompute, .. } = self.settings;
        let supervised = batch.iter().map(Sample::supervised).sum::<usize>().max(1) as f64;
        let step_key = Key::new(seed).named("dropout").with(step);
        let keys: Vec<_> = (0..batch.len() as u64).map(|sample| step_key.with(sample)).collect();
        let (gradient_scale, label_smoothing) = (supervised.recip() as f32, label_smoothing as f32);
        let mut total = 0.0;
        for (samples, keys) in batch.chunks(micro_batch).zip(keys.chunks(micro_batch)) {
            total += self.loss(
                samples,
                Some(Learning { keys, gradient_scale, label_smoothing, recompute }),
            )?;
        }
        Ok((total / supervised, self.optimizer.gradient_norm(self.kernels)?))
    }

    /// Clips and applies the accumulated gradient, and clears it.
    pub fn update(&self, step: u64, lr: f64, gradient_norm: f64) -> Result<()> {
        self.optimizer.update(self.kernels, step, lr, gradient_norm)
    }

    /// The mean loss without dropout or smoothing, if there is anything to measure.
    pub fn evaluate(&self, mut samples: impl Iterator<Item = Sample>) -> Result<Option<f64>> {
        let micro_batch = self.settings.micro_batch.min(self.settings.global_batch);
        let (mut total, mut supervised) = (0.0, 0);
        loop {
            let batch: Vec<_> = samples.by_ref().take(micro_batch).collect();
            if batch.is_empty() {
                return Ok((supervised > 0).then(|| total / supervised as f64));
            }
            total += self.loss(&batch, None)?;
            supervised += batch.iter().map(Sample::supervised).sum::<usize>();
        }
    }

    pub(crate) fn weights_are_finite(&self) -> Result<bool> {
        let squares =
            self.weights.iter().map(|(_, parameter)| self.kernels.squared_norm(&parameter.value));
        compute(|| squares.sum()).map(f64::is_finite)
    }

    fn loss(&self, samples: &[Sample], learning: Option<Learning>) -> Result<f64> {
        let sequences: Vec<_> = samples
            .iter()
            .map(|sample| Sequence { tokens: &sample.tokens, labels: &sample.labels })
            .collect();
        compute(|| self.decoder.loss(self.kernels, &sequences, learning))
    }
}
