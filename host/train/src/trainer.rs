//! A model with its optimizer: gradients, updates and measurements. With several ranks, all of
//! them make each of these calls together.

use std::ops::Range;

use candle_core::Tensor;
use recipec_data::{Environment, HeldOut, Prepared, Sample};
use recipec_model::{KvCache, Learning, Losses, Network, Weights};
use recipec_ops::Backend;
use recipec_plan::estimate::{Flops, Load};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::random::Key;
use recipec_plan::rate::batch_after;
use recipec_plan::schema::{Experts, Optimizer, Train};
use recipec_plan::{Plan, Problems, Result};
use recipec_report::{Answer, Routing};

use crate::Generator;
use crate::compute::{compute, diagnose};
use crate::engine::Engine;
use crate::evaluate::{micro_batch_of, total};
use crate::ranks::{Deal, Team};
use crate::starting_weights::StartingWeights;
use crate::state::{Kept, Pass, Source, State};

pub struct Trainer {
    settings: Train,
    optimizer: Optimizer,
    /// With the number of blocks that have them.
    experts: Option<(Experts, usize)>,
    flops: Flops,
    pub(crate) state: State,
    weights: Weights,
    network: Network,
}

/// Of a whole global batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradient {
    /// The mean over the supervised tokens, with the weighted balancing loss.
    pub loss: f64,
    pub norm: f64,
    pub tokens: u64,
    pub flops: f64,
    pub routing: Option<Routing>,
    /// What the accumulated numbers are yet to be multiplied by.
    correction: f64,
}

/// A rank that has failed still takes part in each pass, without samples.
fn usable(samples: Result<Vec<Sample>>, failures: &mut Problems) -> Vec<Sample> {
    if failures.has_errors() { Vec::new() } else { failures.recover(samples).unwrap_or_default() }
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
        let blocks = &plan.model.decoder.blocks;
        let network = compute(|| Network::new(&plan.model, &weights))?;
        Ok(Self {
            settings: plan.train.clone(),
            optimizer: plan.optimizer.clone(),
            experts: blocks.mlp.experts.map(|experts| (experts, blocks.layers)),
            flops: Flops::of(&plan.model),
            state,
            weights,
            network,
        })
    }

    pub(crate) fn into_engine(self) -> Engine {
        self.state.engine
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    fn team(&self) -> &Team {
        &self.state.engine.team
    }

    /// From the step that follows `done` samples on: each global batch, and this rank's share of it.
    /// The batch that reaches `end` is cut short there.
    pub(crate) fn deals(
        &self,
        mut done: u64,
        end: u64,
    ) -> impl Iterator<Item = (Range<u64>, Deal)> + use<> {
        let (settings, seat) = (self.settings.clone(), self.team().seat());
        std::iter::repeat_with(move || {
            let left = if done < end { end - done } else { u64::MAX };
            let size = batch_after(&settings, done).min(left);
            done += size;
            (done - size..done, Deal::new(size, settings.micro_batch, seat))
        })
    }

    fn losses(
        &self,
        pass: Pass,
        samples: &[Sample],
        learning: Option<Learning>,
    ) -> Result<Result<Option<Losses>>> {
        let (state, backend) = (&self.state, &self.state.engine.backend);
        let work = || self.network.losses(backend, state, samples, learning);
        compute(|| state.pass(pass, work)).map(|losses| losses.map_err(diagnose))
    }

    /// Accumulates the gradient of a global batch from this rank's micro-batches. They come one at a
    /// time, because a whole batch of pictures may not fit in memory. So the batch's supervised
    /// tokens must be `expected`, and a wrong guess is made up for afterwards.
    ///
    /// The inner error is that some rank lacked its samples or ran out of memory. All ranks get it,
    /// and the weights and moments are still those of the step before.
    pub fn backward(
        &self,
        micro_batches: impl ExactSizeIterator<Item = Result<Vec<Sample>>>,
        expected: u64,
        step: u64,
    ) -> Result<Result<Gradient>> {
        let Train { seed, label_smoothing, recompute, .. } = self.settings;
        let (gradient_scale, label_smoothing) =
            ((expected as f64).recip() as f32, label_smoothing as f32);
        let step_key = Key::new(seed).named("dropout").with(step);
        let (passes, mut losses, mut loads) = (micro_batches.len(), Vec::new(), Vec::new());
        let mut shortage = Problems::default();
        for (number, samples) in (1..).zip(micro_batches) {
            let samples = usable(samples, &mut shortage);
            let keys: Vec<_> =
                samples.iter().map(|sample| step_key.with(sample.identity)).collect();
            let learning = Learning { keys: &keys, gradient_scale, label_smoothing, recompute };
            let pass = if number == passes { Pass::Last } else { Pass::Accumulating };
            losses.extend(shortage.recover(self.losses(pass, &samples, Some(learning))?).flatten());
            loads.extend(samples.iter().map(Sample::load));
        }
        self.gradient(&losses, &loads, expected, shortage)
    }

    /// Adds up what all ranks have found.
    fn gradient(
        &self,
        losses: &[Losses],
        loads: &[Load],
        expected: u64,
        shortage: Problems,
    ) -> Result<Result<Gradient>> {
        let load: Load = loads.iter().copied().sum();
        // Only here does the host wait for the device.
        let mut own = compute(|| {
            Ok(vec![
                self.state.gradient_squares()?,
                total(losses)?,
                load.length() as f64,
                load.supervised as f64,
                loads.iter().map(|&load| self.flops.for_sample(load)).sum(),
                0.0,
            ])
        })?;
        own.resize(
            own.len() + self.experts.map_or(0, |(experts, blocks)| experts.count * blocks),
            0.0,
        );
        for balance in losses.iter().filter_map(|losses| losses.balance.as_ref()) {
            own[5..]
                .iter_mut()
                .zip([&balance.loss].into_iter().chain(&balance.selections))
                .for_each(|(sum, part)| *sum += part);
        }
        if let Err(problems) = self.team().agree(shortage)? {
            return Ok(Err(problems));
        }
        let sums = self.team().sum(&own)?;
        let supervised = sums[3].max(1.0);
        let (mut loss, balance_loss) = (sums[1] / supervised, sums[5] / supervised);
        let routing = self.experts.map(|(experts, _)| {
            loss += experts.balance * balance_loss;
            Routing::new(balance_loss, sums[6..].chunks(experts.count))
        });
        let correction = expected as f64 / supervised;
        Ok(Ok(Gradient {
            loss,
            norm: sums[0].sqrt() * correction,
            tokens: sums[2] as u64,
            flops: sums[4],
            routing,
            correction,
        }))
    }

    /// Clips and applies the accumulated gradient, and clears it.
    pub fn update(&self, step: u64, lr: f64, gradient: &Gradient) -> Result<()> {
        // PyTorch adds the same small number.
        let clipping =
            self.optimizer.clip.map_or(1.0, |clip| (clip / (gradient.norm + 1e-6)).min(1.0));
        compute(|| self.state.update(&self.optimizer, step, lr, clipping * gradient.correction))
    }

    /// The mean loss without dropout or smoothing, if there is anything to measure. The inner
    /// error is as for `backward`.
    pub(crate) fn mean_loss(
        &self,
        prepared: &Prepared,
        part: HeldOut,
        limit: Option<u64>,
    ) -> Result<Result<Option<f64>>> {
        let (dataset, seat) = (&prepared.dataset, self.team().seat());
        let deal = Deal::new(
            dataset.measured_samples(part, limit),
            micro_batch_of(&self.settings, seat[1]),
            seat,
        );
        let (mut loss, mut supervised, mut shortage) = (0.0, 0, Problems::default());
        for share in deal.micro_batches(0) {
            let samples =
                usable(dataset.held_out_share(part, limit, share).collect(), &mut shortage);
            let losses = shortage.recover(self.losses(Pass::Measuring, &samples, None)?).flatten();
            loss += compute(|| total(losses.as_slice()))?;
            supervised += samples.iter().map(Sample::supervised).sum::<usize>();
        }
        let agreed = self.team().agree(shortage)?;
        let sums = self.team().sum(&[loss, supervised as f64])?;
        Ok(agreed.map(|()| (sums[1] > 0.0).then(|| sums[0] / sums[1])))
    }

    /// What `eval.answers` asks for. The first rank answers, and the others lend it their weights.
    pub(crate) fn answers(&self, prepared: &Prepared) -> Result<Vec<Answer>> {
        let (state, team) = (&self.state, self.team());
        if !team.is_first() {
            while team.any(false)? {
                self.losses(Pass::Measuring, &[], None)??;
            }
            return Ok(Vec::new());
        }
        let next_logits = |piece: &Sample, cache: &mut KvCache| {
            if state.is_streamed() {
                team.any(true)?;
            }
            let work = || self.network.next_logits(&state.engine.backend, state, piece, cache);
            compute(|| state.pass(Pass::Measuring, work)?)
        };
        let Prepared { plan, dataset, .. } = prepared;
        let generator = Generator::new(plan, dataset.codec(), Box::new(next_logits))?;
        let answers = generator.answer(dataset, HeldOut::Validation, plan.eval.answers, None)?;
        team.any(false).map(|_| answers)
    }

    pub(crate) fn weights_are_finite(&self) -> Result<bool> {
        Ok(!self.team().any(!compute(|| self.state.own_weights_are_finite())?)?)
    }
}
