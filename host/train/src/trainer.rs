//! A model with its optimizer: gradients, updates and measurements. With several ranks, all of
//! them make each of these calls together.

use candle_core::Tensor;
use recipec_data::{Environment, HeldOut, Prepared, Sample};
use recipec_model::{KvCache, Learning, Network, Weights};
use recipec_ops::Backend;
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::random::Key;
use recipec_plan::schema::{Optimizer, Train};
use recipec_plan::{Plan, Result};

use crate::engine::{Engine, compute};
use crate::evaluate::{micro_batch_of, total};
use crate::ranks::{Deal, Team};
use crate::starting_weights::StartingWeights;
use crate::state::{Kept, Pass, Source, State};
use crate::{Answer, Generator};

pub struct Trainer {
    settings: Train,
    optimizer: Optimizer,
    pub(crate) state: State,
    weights: Weights,
    network: Network,
}

/// Of a whole global batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gradient {
    /// The mean over the supervised tokens.
    pub loss: f64,
    pub norm: f64,
    pub tokens: u64,
}

impl Trainer {
    /// On one device, from the plan's own starting weights.
    pub fn fresh(prepared: &Prepared, backend: Backend, environment: Environment) -> Result<Self> {
        let weights = StartingWeights::open(&prepared.plan, &prepared.inputs, None, environment)?;
        Self::starting_from(&prepared.plan, backend, |spec| weights.load(spec))
    }

    /// On one device, from given weights and with an optimizer that has seen nothing.
    pub fn starting_from(
        plan: &Plan,
        backend: Backend,
        load: impl Fn(&ParameterSpec) -> Result<Tensor>,
    ) -> Result<Self> {
        Self::beginning(plan, Engine::alone(backend), load)
    }

    pub(crate) fn beginning(
        plan: &Plan,
        engine: Engine,
        load: impl Fn(&ParameterSpec) -> Result<Tensor>,
    ) -> Result<Self> {
        Self::new(plan, engine, &|spec, kept| {
            (kept == Kept::Weight).then(|| load(spec)).transpose()
        })
    }

    pub(crate) fn new(plan: &Plan, engine: Engine, source: &Source) -> Result<Self> {
        let state = State::new(engine, &plan.model, source)?;
        let weights = compute(|| state.weights(&plan.model))?;
        let network = compute(|| Network::new(&plan.model, &weights))?;
        Ok(Self {
            settings: plan.train.clone(),
            optimizer: plan.optimizer.clone(),
            state,
            weights,
            network,
        })
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    fn team(&self) -> &Team {
        &self.state.engine.team
    }

    /// This rank's share of each global batch.
    pub(crate) fn deal(&self) -> Deal {
        Deal::new(self.settings.global_batch as u64, self.settings.micro_batch, self.team().seat())
    }

    fn losses(
        &self,
        pass: Pass,
        samples: &[Sample],
        learning: Option<Learning>,
    ) -> Result<Option<Tensor>> {
        let (state, backend) = (&self.state, &self.state.engine.backend);
        compute(|| state.pass(pass, || self.network.losses(backend, state, samples, learning)))
    }

    /// Accumulates the gradient of a global batch with `supervised` tokens in all, from this
    /// rank's micro-batches. They come one at a time, because a whole batch of pictures may not fit
    /// in memory.
    pub fn backward(
        &self,
        micro_batches: impl ExactSizeIterator<Item = Result<Vec<Sample>>>,
        supervised: u64,
        step: u64,
    ) -> Result<Gradient> {
        let Train { seed, label_smoothing, recompute, .. } = self.settings;
        let (gradient_scale, label_smoothing) =
            ((supervised as f64).recip() as f32, label_smoothing as f32);
        let step_key = Key::new(seed).named("dropout").with(step);
        let mut sample_keys = (self.deal().first()..).map(|sample| step_key.with(sample));
        let (passes, mut losses, mut tokens) = (micro_batches.len(), Vec::new(), 0);
        for (number, samples) in (1..).zip(micro_batches) {
            let samples = samples?;
            let keys: Vec<_> = sample_keys.by_ref().take(samples.len()).collect();
            let learning = Learning { keys: &keys, gradient_scale, label_smoothing, recompute };
            let pass = if number == passes { Pass::Last } else { Pass::Accumulating };
            losses.extend(self.losses(pass, &samples, Some(learning))?);
            tokens += samples.iter().map(|sample| sample.tokens.len()).sum::<usize>();
        }
        // Only here does the host wait for the device.
        let own = compute(|| Ok([self.state.gradient_squares()?, total(&losses)?, tokens as f64]))?;
        let [squares, loss, tokens] = self.team().sum(own)?;
        Ok(Gradient { loss: loss / supervised as f64, norm: squares.sqrt(), tokens: tokens as u64 })
    }

    /// Clips and applies the accumulated gradient, and clears it.
    pub fn update(&self, step: u64, lr: f64, gradient_norm: f64) -> Result<()> {
        compute(|| self.state.update(&self.optimizer, step, lr, gradient_norm))
    }

    /// The mean loss without dropout or smoothing, if there is anything to measure.
    pub(crate) fn mean_loss(
        &self,
        prepared: &Prepared,
        part: HeldOut,
        limit: Option<u64>,
    ) -> Result<Option<f64>> {
        let (dataset, seat) = (&prepared.dataset, self.team().seat());
        let deal = Deal::new(
            dataset.measured_samples(part, limit),
            micro_batch_of(&self.settings, seat[1]),
            seat,
        );
        let (mut loss, mut supervised) = (0.0, 0);
        for share in deal.micro_batches(0) {
            let samples = dataset.held_out_share(part, limit, share).collect::<Result<Vec<_>>>()?;
            let losses = self.losses(Pass::Measuring, &samples, None)?;
            loss += compute(|| total(losses.as_slice()))?;
            supervised += samples.iter().map(Sample::supervised).sum::<usize>();
        }
        let [loss, supervised] = self.team().sum([loss, supervised as f64])?;
        Ok((supervised > 0.0).then(|| loss / supervised))
    }

    /// What `eval.answers` asks for. The first rank answers, and the others lend it their weights.
    pub(crate) fn answers(&self, prepared: &Prepared) -> Result<Vec<Answer>> {
        let (state, team) = (&self.state, self.team());
        if !team.is_first() {
            while team.any(false)? {
                self.losses(Pass::Measuring, &[], None)?;
            }
            return Ok(Vec::new());
        }
        let next_logits = |piece: &Sample, cache: &mut KvCache| {
            if state.is_streamed() {
                team.any(true)?;
            }
            let work = || self.network.next_logits(&state.engine.backend, state, piece, cache);
            compute(|| state.pass(Pass::Measuring, work))
        };
        let Prepared { plan, dataset, .. } = prepared;
        let generator = Generator::new(plan, dataset.codec(), Box::new(next_logits))?;
        let answers = generator.answer(dataset, HeldOut::Validation, plan.eval.answers)?;
        team.any(false).map(|_| answers)
    }

    pub(crate) fn weights_are_finite(&self) -> Result<bool> {
        Ok(!self.team().any(!compute(|| self.state.own_weights_are_finite())?)?)
    }
}
