//! The outer training loop.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use recipec_data::{Environment, HeldOut, Prepared, Sample, prefetch};
use recipec_plan::rate::{RateCurve, total_steps};
use recipec_plan::schema::Train;
use recipec_plan::{Code, Problem, Problems, Result};
use serde::Serialize;

use crate::checkpoint::{Checkpoint, Position};
use crate::metrics::MetricsLog;
use crate::run_folder::{RunFolder, load_latest, require_same_run};
use crate::{Answer, Devices, KernelChoice, StepMetrics, Trainer, machine};

pub struct RunOptions<'a> {
    pub out: &'a Path,
    pub environment: Environment<'a>,
    pub devices: Devices,
    pub kernels: KernelChoice,
    pub stop_after: Option<u64>,
    /// Called just before the first step. Once its flag is set, the run saves after the current
    /// step and returns.
    pub watch_interruptions: fn() -> Result<Arc<AtomicBool>>,
}

/// Told of a run's progress.
pub trait Observer {
    fn problem(&self, problem: &Problem);
    fn started(&self, start: &Start);
    fn stepped(&self, metrics: &StepMetrics);
    fn saved(&self, checkpoint: &Path);
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Start {
    /// Steps that were done before this process began.
    pub resumed_at: u64,
    pub last_step: u64,
    pub total_steps: u64,
    pub threads: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finished,
    /// By `--stop-after`.
    Stopped,
    Interrupted,
}

#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub ending: Ending,
    pub step: u64,
    pub total_steps: u64,
    /// The path of that step's checkpoint, for display.
    pub checkpoint: String,
    /// The last step's metrics, unless there was nothing left to do.
    pub metrics: Option<StepMetrics>,
    /// What `eval.answers` asks for, once the run has just finished.
    #[serde(skip)]
    pub answers: Vec<Answer>,
}

/// Trains, or resumes, the run in `options.out`.
pub fn run(prepared: &Prepared, options: &RunOptions, observer: &dyn Observer) -> Result<Outcome> {
    let mut run = Run::open(prepared, options, observer)?;
    let last_step = options.stop_after.map_or(run.total_steps, |step| step.min(run.total_steps));
    let mut metrics = None;
    if run.position.step < last_step {
        let log = run.folder.begin(prepared, run.position.step)?;
        let (resumed_at, total_steps) = (run.position.step, run.total_steps);
        observer.started(&Start {
            resumed_at,
            last_step,
            total_steps,
            threads: rayon::current_num_threads(),
        });
        let mut samples = prepared.dataset.training(run.position.samples);
        let sizes = (resumed_at..last_step).flat_map(|_| micro_batch_sizes(&prepared.plan.train));
        let batches = sizes.map(move |size| samples.next_batch(size));
        metrics = std::thread::scope(|scope| run.train(prefetch(scope, batches), log, last_step))?;
    }
    let step = run.position.step;
    let checkpoint = run.folder.checkpoint_path(step).display().to_string();
    let ending = match step {
        _ if step >= run.total_steps => Ending::Finished,
        _ if step >= last_step => Ending::Stopped,
        _ => Ending::Interrupted,
    };
    let asked = if ending == Ending::Finished && metrics.is_some() {
        prepared.plan.eval.answers
    } else {
        0
    };
    let answers =
        run.trainer.generator(prepared)?.answer(&prepared.dataset, HeldOut::Validation, asked)?;
    Ok(Outcome {
        ending,
        step,
        total_steps: run.total_steps.max(step),
        checkpoint,
        metrics,
        answers,
    })
}

fn micro_batch_sizes(train: &Train) -> impl Iterator<Item = usize> + use<> {
    let (global, micro) = (train.global_batch, train.micro_batch);
    (0..global).step_by(micro).map(move |done| micro.min(global - done))
}

struct Run<'a> {
    prepared: &'a Prepared,
    options: &'a RunOptions<'a>,
    observer: &'a dyn Observer,
    folder: RunFolder,
    trainer: Trainer,
    position: Position,
    total_steps: u64,
    /// The step of the latest checkpoint, or 0.
    saved_step: u64,
}

impl<'a> Run<'a> {
    fn open(
        prepared: &'a Prepared,
        options: &'a RunOptions,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let plan = &prepared.plan;
        let mut problems = Problems::default();
        machine::check(plan, &options.devices, &mut problems);
        problems.stop_on_error()?;

        prepared.inputs.fetch(options.environment)?;
        let folder = RunFolder::claim(options.out, plan)?;
        let total_steps = total_steps(&plan.train, prepared.dataset.samples_per_epoch());
        let schedule = RateCurve::new(&plan.optimizer, total_steps);
        let restored = load_latest(options.out, &mut problems, |checkpoint| {
            require_same_run(&checkpoint.plan()?, plan, checkpoint.folder())?;
            Ok((
                Trainer::restored(prepared, options.kernels, &checkpoint, options.environment)?,
                checkpoint.position(),
            ))
        })?;
        let (trainer, position) = match restored {
            Some(restored) => restored,
            None => (
                Trainer::fresh(prepared, options.kernels, options.environment)?,
                Position { step: 0, samples: 0, tokens: 0, schedule },
            ),
        };
        if position.step < total_steps {
            problems.extend(position.schedule.kept_for(total_steps));
        }
        problems.iter().for_each(|problem| observer.problem(problem));
        Ok(Self {
            prepared,
            options,
            observer,
            folder,
            trainer,
            position,
            total_steps,
            saved_step: position.step,
        })
    }

    fn train(
        &mut self,
        mut micro_batches: impl Iterator<Item = Result<Vec<Sample>>>,
        mut log: MetricsLog,
        last_step: u64,
    ) -> Result<Option<StepMetrics>> {
        let plan = &self.prepared.plan;
        let interrupted = (self.options.watch_interruptions)()?;
        let (mut step_started, mut last_save) = (Instant::now(), Instant::now());
        for step in self.position.step + 1..=last_step {
            let is_due = |every: Option<u64>| every.is_some_and(|every| step.is_multiple_of(every));

            let mut metrics = self.learn(&mut micro_batches, step, step_started)?;
            if is_due(plan.eval.every) || step == self.total_steps {
                metrics.val_loss = self.measure(HeldOut::Validation, plan.eval.max_samples)?;
            }
            if step == self.total_steps {
                metrics.test_loss = self.measure(HeldOut::Test, None)?;
            }
            log.append(&metrics)?;
            self.observer.stepped(&metrics);

            let is_leaving = step == last_step || interrupted.load(Ordering::Relaxed);
            let minutes = last_save.elapsed().as_secs_f64() / 60.0;
            let is_overdue = plan.checkpoint.every_minutes.is_some_and(|limit| minutes >= limit);
            if is_leaving || is_overdue || is_due(plan.checkpoint.every) {
                log.sync()?;
                self.save()?;
                last_save = Instant::now();
            }
            if is_leaving {
                return Ok(Some(metrics));
            }
            step_started = Instant::now();
        }
        Ok(None)
    }

    /// One optimizer step.
    fn learn(
        &mut self,
        micro_batches: impl Iterator<Item = Result<Vec<Sample>>>,
        step: u64,
        started: Instant,
    ) -> Result<StepMetrics> {
        let Prepared { plan, dataset, .. } = self.prepared;
        let samples = self.position.samples..self.position.samples + plan.train.global_batch as u64;
        let mut step_tokens = 0;
        let own = micro_batches.take(micro_batch_sizes(&plan.train).count()).inspect(|batch| {
            step_tokens +=
                batch.iter().flatten().map(|sample| sample.tokens.len() as u64).sum::<u64>();
        });
        let (loss, grad_norm) =
            self.trainer.backward(own, dataset.supervised_in(samples.clone()), step)?;
        self.require_finite(loss.is_finite(), &format!("the loss of step {step} is {loss}"))?;
        self.require_finite(
            grad_norm.is_finite(),
            &format!("the gradient norm of step {step} is {grad_norm}"),
        )?;
        let lr = self.position.schedule.at(step);
        self.trainer.update(step, lr, grad_norm)?;

        self.position.step = step;
        self.position.samples = samples.end;
        self.position.tokens += step_tokens;
        let (tokens, tokens_per_s) =
            (self.position.tokens, step_tokens as f64 / started.elapsed().as_secs_f64());
        Ok(StepMetrics {
            step,
            loss,
            grad_norm,
            lr,
            tokens,
            tokens_per_s,
            val_loss: None,
            test_loss: None,
        })
    }

    fn measure(&self, part: HeldOut, limit: Option<u64>) -> Result<Option<f64>> {
        let loss = self.trainer.mean_loss(self.prepared.dataset.held_out(part, limit))?;
        let fault = format!("the held-out loss after step {} is not finite", self.position.step);
        self.require_finite(loss.is_none_or(f64::is_finite), &fault).map(|()| loss)
    }

    fn save(&mut self) -> Result<()> {
        let step = self.position.step;
        self.require_finite(
            self.trainer.weights_are_finite()?,
            &format!("the weights overflowed in step {step}"),
        )?;
        let path = self.folder.checkpoint_path(step);
        Checkpoint::save(&path, self.prepared, &self.trainer, self.position)?;
        self.saved_step = step;
        self.observer.saved(&path);
        self.prepared.plan.checkpoint.keep.map_or(Ok(()), |keep| self.folder.prune(keep))
    }

    fn require_finite(&self, is_finite: bool, fault: &str) -> Result<()> {
        if is_finite {
            return Ok(());
        }
        let kept = match self.saved_step {
            0 => "no checkpoint had been saved".to_owned(),
            step => {
                format!("the last checkpoint is {}", self.folder.checkpoint_path(step).display())
            }
        };
        Err(Problem::error(Code::NonFinite, format!("{fault}, so the run stopped; {kept}"))
            .hint("lower `optimizer.lr` or lengthen the warmup, and train in a new folder")
            .into())
    }
}
