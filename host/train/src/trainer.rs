//! A model with its optimizer: gradients, updates and measurements. With several ranks, all of
//! them make each of these calls together.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::Tensor;
use recipec_data::{HeldOut, Prepared, Sample};
use recipec_model::{Balance, Head, KvCache, Network, Training, Weights};
use recipec_ops::Backend;
use recipec_plan::estimate::{Flops, Load};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::random::Key;
use recipec_plan::rate::batch_after;
use recipec_plan::schema::{self, Train};
use recipec_plan::{Plan, Problems, Result};
use recipec_report::Answer;
use recipec_store::Environment;

use crate::Generator;
use crate::compute::{compute, diagnose};
use crate::engine::Engine;
use crate::objective::{self, LOSS, Objective, Terms, Totals};
use crate::optimizer::{self, Optimizer, Step};
use crate::ranks::{Deal, Team, micro_batch_of};
use crate::starting_weights::StartingWeights;
use crate::state::{Pass, Saved, Source, State};

pub struct Trainer {
    settings: Train,
    objective: Box<dyn Objective>,
    optimizer: Box<dyn Optimizer>,
    optimizer_settings: schema::Optimizer,
    flops: Flops,
    pub(crate) state: State,
    weights: Weights,
    network: Network,
}

/// Of a whole global batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradient {
    /// The objective's, with the weighted balancing loss.
    pub loss: f64,
    pub norm: f64,
    pub tokens: u64,
    pub flops: f64,
    /// The objective's other metrics, and the balancing loss.
    pub metrics: BTreeMap<String, f64>,
    /// For each router, the rows that each expert got.
    pub selections: Vec<Vec<f64>>,
    /// What the accumulated numbers are yet to be multiplied by.
    correction: f64,
}

/// Of one micro-batch.
type PassResult = (Terms, Option<Balance>);

/// What one rank's micro-batches have given.
#[derive(Default)]
struct Accumulated {
    results: Vec<PassResult>,
    loads: Vec<Load>,
    count: u64,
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
        Self::new(plan, engine, &|spec, saved| {
            (saved == Saved::Weight).then(|| load(spec)).transpose()
        })
    }

    pub(crate) fn new(plan: &Plan, engine: Engine, source: &Source) -> Result<Self> {
        let state = State::new(engine, plan, source)?;
        let weights = compute(|| state.weights(&plan.model))?;
        let network = compute(|| Network::new(&plan.model, &weights))?;
        Ok(Self {
            settings: plan.train.clone(),
            objective: objective::of(plan),
            optimizer: optimizer::of(&plan.optimizer),
            optimizer_settings: plan.optimizer.clone(),
            flops: Flops::of(network.graph()),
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
        let settings = self.settings.clone();
        let seat = self.team().seat();
        std::iter::repeat_with(move || {
            let left = if done < end { end - done } else { u64::MAX };
            let size = batch_after(&settings, done).min(left);
            done += size;
            (done - size..done, Deal::new(size, settings.micro_batch, seat))
        })
    }

    fn pass(
        &self,
        pass: Pass,
        samples: &[Sample],
        training: Option<Training>,
    ) -> Result<Result<Option<PassResult>>> {
        let (state, backend) = (&self.state, &self.state.engine.backend);
        let objective = |head: Head| match training {
            Some(training) => self.objective.train(head, samples, training.token_weight),
            None => self.objective.measure(head, samples),
        };
        let work = || self.network.forward(backend, state, samples, training, objective);
        compute(|| state.pass(pass, work)).map(|result| result.map_err(diagnose))
    }

    /// Replaces each number by its sum over all ranks.
    fn sum_over_ranks<'a>(&self, numbers: impl Iterator<Item = &'a mut f64>) -> Result<()> {
        let numbers = Vec::from_iter(numbers);
        let sums = self.team().sum(&Vec::from_iter(numbers.iter().map(|number| **number)))?;
        numbers.into_iter().zip(sums).for_each(|(number, sum)| *number = sum);
        Ok(())
    }

    /// Accumulates the gradient of a global batch from this rank's micro-batches. They come one at a
    /// time, because a whole batch of pictures may not fit in memory. So the objective's
    /// count of the batch must be `expected`, and a wrong guess is made up for afterwards.
    ///
    /// The inner error is that some rank lacked its samples or ran out of memory. All ranks get it,
    /// and the weights and the optimizer's state are still those of the step before.
    pub fn backward(
        &self,
        micro_batches: impl ExactSizeIterator<Item = Result<Vec<Sample>>>,
        expected: u64,
        step: u64,
    ) -> Result<Result<Gradient>> {
        let token_weight = (expected as f64).recip() as f32;
        let step_key = Key::new(self.settings.seed).named("dropout").with(step);
        let passes = micro_batches.len();
        let mut own = Accumulated::default();
        let mut shortage = Problems::default();
        for (number, samples) in (1..).zip(micro_batches) {
            let samples = usable(samples, &mut shortage);
            let keys: Vec<_> =
                samples.iter().map(|sample| step_key.with(sample.identity)).collect();
            let training =
                Training { keys: &keys, token_weight, recompute: self.settings.recompute };
            let pass = if number == passes { Pass::Last } else { Pass::Accumulating };
            own.results
                .extend(shortage.recover(self.pass(pass, &samples, Some(training))?).flatten());
            own.loads.extend(samples.iter().map(Sample::load));
            own.count += self.objective.count(&samples);
        }
        self.gradient(&own, expected, shortage)
    }

    /// Adds up what all ranks have found.
    fn gradient(
        &self,
        own: &Accumulated,
        expected: u64,
        shortage: Problems,
    ) -> Result<Result<Gradient>> {
        // Only here does the host wait for the device.
        let mut squares = compute(|| self.state.gradient_squares())?;
        let mut totals = Totals { count: own.count as f64, ..Totals::new(&*self.objective) };
        let mut balance = Balance::zero(self.network.graph());
        for (terms, part) in &own.results {
            compute(|| totals.add(terms))?;
            part.iter().for_each(|part| balance.add(part));
        }
        let mut tokens = own.loads.iter().copied().sum::<Load>().length() as f64;
        let mut flops = own.loads.iter().map(|&load| self.flops.for_sample(load)).sum::<f64>();
        if let Err(problems) = self.team().agree(shortage)? {
            return Ok(Err(problems));
        }
        let plain = [&mut squares, &mut tokens, &mut flops].into_iter();
        self.sum_over_ranks(plain.chain(totals.numbers_mut()).chain(balance.numbers_mut()))?;

        let count = totals.count.max(1.0);
        let means = totals.sums.iter().map(|(name, sum)| (name.to_string(), sum / count));
        let mut metrics = BTreeMap::from_iter(means);
        let mut loss = metrics.remove(LOSS).unwrap_or_default();
        if let Some(experts) = self.network.graph().routers().next() {
            loss += experts.balance * (balance.loss / count);
            metrics.insert("balance_loss".to_owned(), balance.loss / count);
        }
        let correction = expected as f64 / count;
        Ok(Ok(Gradient {
            loss,
            norm: squares.sqrt() * correction,
            tokens: tokens as u64,
            flops,
            metrics,
            selections: balance.selections,
            correction,
        }))
    }

    /// Clips and applies the accumulated gradient, and clears it.
    pub fn update(&self, number: u64, lr: f64, gradient: &Gradient) -> Result<()> {
        let settings = &self.optimizer_settings;
        // PyTorch adds the same small number.
        let clipping = settings.clip.map_or(1.0, |clip| (clip / (gradient.norm + 1e-6)).min(1.0));
        let gradient_scale = clipping * gradient.correction;
        let step_for = |spec: &ParameterSpec| {
            let (lr_scale, weight_decay) = spec.lr_scale_and_decay(settings);
            Step { number, lr: lr * lr_scale, weight_decay, gradient_scale }
        };
        compute(|| self.state.update(&*self.optimizer, step_for))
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
        let mut totals = Totals::new(&*self.objective);
        let mut shortage = Problems::default();
        for share in deal.micro_batches(0) {
            let samples =
                usable(dataset.held_out_share(part, limit, share).collect(), &mut shortage);
            if let Some((terms, _)) =
                shortage.recover(self.pass(Pass::Measuring, &samples, None)?).flatten()
            {
                compute(|| totals.add(&terms))?;
            }
            totals.count += self.objective.count(&samples) as f64;
        }
        let agreed = self.team().agree(shortage)?;
        self.sum_over_ranks(totals.numbers_mut())?;
        Ok(agreed.map(|()| totals.mean(LOSS)))
    }

    /// What `eval.answers` asks for. The first rank answers, and the others lend it their weights.
    pub(crate) fn answers(&self, prepared: &Prepared) -> Result<Vec<Answer>> {
        let (state, team) = (&self.state, self.team());
        if !team.is_first() {
            while team.any(false)? {
                self.pass(Pass::Measuring, &[], None)??;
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
