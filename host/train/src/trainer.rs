//! A model with its optimizer: gradients, updates and measurements. With several ranks, all of
//! them make each of these calls together.

use std::ops::Range;

use candle_core::Tensor;
use recipec_data::{Dataset, HeldOut, Prepared, Sample};
use recipec_model::{Balance, KvCache, Training, Weights};
use recipec_ops::Backend;
use recipec_plan::estimate::{Arithmetic, Load};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::random::Key;
use recipec_plan::schema::{self, Train};
use recipec_plan::{Plan, Problems, Result};
use recipec_report::Answer;
use recipec_store::Environment;

use crate::Generator;
use crate::compute::compute;
use crate::engine::Engine;
use crate::generate::Predictor;
use crate::objective::{CrossEntropy, LOSS, Loss, Metrics, Objective, Terms, Totals};
use crate::optimizer::Step;
use crate::ranks::{Team, micro_batch_of};
use crate::replica::Replica;
use crate::scoring::{Scorer, Scoring, usable};
use crate::starting_weights::StartingWeights;
use crate::state::Pass;

pub struct Trainer {
    settings: Train,
    objective: Box<dyn Objective>,
    optimizer: schema::Optimizer,
    arithmetic: Arithmetic,
    pub(crate) model: Replica,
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
    pub metrics: Metrics,
    /// For each router, the rows that each expert got.
    pub selections: Vec<Vec<f64>>,
    /// What the accumulated numbers are yet to be multiplied by.
    correction: f64,
}

/// What one rank's micro-batches have given.
#[derive(Default)]
struct Accumulated {
    results: Vec<(Terms, Option<Balance>)>,
    loads: Vec<Load>,
}

impl Trainer {
    /// For the plain cross-entropy on one device, from the plan's own starting weights.
    pub fn fresh(
        Prepared { plan, inputs, .. }: &Prepared,
        backend: Backend,
        environment: Environment,
    ) -> Result<Self> {
        let weights =
            StartingWeights::open(&plan.model, plan.train.seed, inputs, None, environment)?;
        Self::starting_from(plan, backend, |spec| weights.load(spec))
    }

    /// The same from given weights.
    pub fn starting_from(
        plan: &Plan,
        backend: Backend,
        load: impl Fn(&ParameterSpec) -> Result<Tensor>,
    ) -> Result<Self> {
        let model = Replica::starting(&plan.model, &plan.optimizer, Engine::alone(backend), load)?;
        Ok(Self::new(plan, model, Box::new(CrossEntropy::of(plan))))
    }

    pub(crate) fn new(plan: &Plan, model: Replica, objective: Box<dyn Objective>) -> Self {
        Self {
            settings: plan.train.clone(),
            objective,
            optimizer: plan.optimizer.clone(),
            arithmetic: Arithmetic::of(plan),
            model,
        }
    }

    pub fn weights(&self) -> &Weights {
        &self.model.weights
    }

    fn team(&self) -> &Team {
        self.model.team()
    }

    /// Before `backward`, whose inner error it has.
    pub(crate) fn begin_batch(
        &mut self,
        dataset: &Dataset,
        numbers: Range<u64>,
    ) -> Result<Result<()>> {
        self.objective.begin_batch(
            Scoring { scorer: &self.model, dataset, settings: &self.settings },
            numbers,
        )
    }

    /// Replaces each number by its sum over all ranks.
    fn sum_over_ranks<'a>(&self, numbers: impl Iterator<Item = &'a mut f64>) -> Result<()> {
        let numbers = Vec::from_iter(numbers);
        let sums = self.team().sum(&Vec::from_iter(numbers.iter().map(|number| **number)))?;
        numbers.into_iter().zip(sums).for_each(|(number, sum)| *number = sum);
        Ok(())
    }

    /// Accumulates the gradient of a global batch from this rank's micro-batches. They come one at a
    /// time, because a whole batch of pictures may not fit in memory. So its supervised
    /// tokens must be `expected`, and a wrong guess is made up for afterwards.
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
            let nothing: Loss = Box::new(|_| Ok(Terms::new()));
            let loss = shortage.recover(self.objective.loss(&samples, token_weight)?);
            let (samples, loss) = loss.map_or((&[][..], nothing), |loss| (&samples, loss));

            let keys: Vec<_> =
                samples.iter().map(|sample| step_key.with(sample.identity)).collect();
            let training =
                Training { keys: &keys, token_weight, recompute: self.settings.recompute };
            let pass = if number == passes { Pass::Last } else { Pass::Accumulating };
            own.results.extend(
                shortage.recover(self.model.pass(pass, samples, Some(training), loss)?).flatten(),
            );
            own.loads.extend(samples.iter().map(Sample::load));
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
        let mut squares = compute(|| self.model.state.gradient_squares())?;
        let mut totals = Totals::new(self.objective.terms());
        let mut balance = Balance::zero(self.model.network.graph());
        for (terms, part) in &own.results {
            compute(|| totals.add(terms))?;
            part.iter().for_each(|part| balance.add(part));
        }
        let load: Load = own.loads.iter().copied().sum();
        let (mut tokens, mut supervised) = (load.length() as f64, load.supervised as f64);
        let mut flops =
            own.loads.iter().map(|&load| self.arithmetic.for_sequence(load)).sum::<f64>();
        if let Err(problems) = self.team().agree(shortage)? {
            return Ok(Err(problems));
        }
        let plain = [&mut squares, &mut tokens, &mut supervised, &mut flops].into_iter();
        self.sum_over_ranks(plain.chain(totals.numbers_mut()).chain(balance.numbers_mut()))?;

        let count = supervised.max(1.0);
        let mut metrics = totals.means();
        self.objective.complete(&mut metrics);
        let mut loss = metrics.remove(LOSS).unwrap_or_default();
        if let Some(experts) = self.model.network.graph().routers().next() {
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
        let settings = &self.optimizer;
        // PyTorch adds the same small number.
        let clipping = settings.clip.map_or(1.0, |clip| (clip / (gradient.norm + 1e-6)).min(1.0));
        let gradient_scale = clipping * gradient.correction;
        let step_for = |spec: &ParameterSpec| {
            let (lr_scale, weight_decay) = spec.lr_scale_and_decay(settings);
            Step { number, lr: lr * lr_scale, weight_decay, gradient_scale }
        };
        compute(|| self.model.state.update(settings, step_for))
    }

    /// Without dropout or smoothing. The inner error is as for `backward`.
    pub(crate) fn measure(
        &self,
        dataset: &Dataset,
        part: HeldOut,
        limit: Option<u64>,
    ) -> Result<Result<Metrics>> {
        self.objective.measure(
            Scoring { scorer: &self.model, dataset, settings: &self.settings },
            part,
            limit,
        )
    }

    /// What `eval.answers` asks for. The first rank answers, and the others lend it their weights.
    pub(crate) fn answers(&self, prepared: &Prepared) -> Result<Vec<Answer>> {
        let (state, team) = (&self.model.state, self.team());
        if !team.is_first() {
            while team.any(false)? {
                self.model.token_losses(&[])??;
            }
            return Ok(Vec::new());
        }
        let (backend, network) = (&state.engine.backend, &self.model.network);
        let next_logits = Box::new(|sequences: &[usize], pieces, cache: &mut KvCache| {
            if state.is_streamed() {
                team.any(true)?;
            }
            let work = || network.next_logits(backend, state, (sequences, pieces), cache);
            compute(|| state.pass(Pass::Measuring, work)?)
        });
        let Prepared { plan, dataset, .. } = prepared;
        let model = Predictor { graph: network.graph(), backend, next_logits };
        // The memory estimate has room for a micro-batch.
        let batch = micro_batch_of(&plan.train, team.seat()[1]);
        let generator = Generator::new(plan, dataset.codec(), model)?.with_batch(Some(batch));
        let answers =
            generator.answer(dataset, HeldOut::Validation, plan.eval.answers, (None, None))?;
        team.any(false).map(|_| answers)
    }

    pub(crate) fn weights_are_finite(&self) -> Result<bool> {
        Ok(!self.team().any(!compute(|| self.model.state.own_weights_are_finite())?)?)
    }
}
