//! The outer training loop.

mod opening;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use recipec_data::{Environment, HeldOut, Prepared, Sample, prefetch};
use recipec_plan::estimate::Execution;
use recipec_plan::{Code, Problem, Result};
use serde::Serialize;

use self::opening::Arrival;
pub use self::opening::check_fit;
use crate::checkpoint::{Checkpoint, Position};
use crate::devices::Unit;
use crate::metrics::MetricsLog;
use crate::ranks::{Deal, Team};
use crate::run_folder::{RunFolder, checkpoint_path};
use crate::{Answer, Gradient, Hardware, Place, Report, StepMetrics, Trainer};

pub struct RunOptions<'a> {
    pub out: &'a Path,
    pub environment: Environment<'a>,
    pub hardware: Hardware,
    pub place: Place,
    /// With several ranks, a failure is told here and ends the process.
    pub report: Report,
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

#[derive(Clone, Debug, Serialize)]
pub struct Start {
    /// Steps that were done before this process began.
    pub resumed_at: u64,
    pub last_step: u64,
    pub total_steps: u64,
    /// Of each rank.
    pub threads: usize,
    /// `CPU`, or the first rank's GPU.
    pub device: String,
    #[serde(flatten)]
    pub execution: Execution,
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

/// Trains, or resumes, the run in `options.out`. Every rank calls this.
pub fn run(prepared: &Prepared, options: &RunOptions, observer: &dyn Observer) -> Result<Outcome> {
    let arrival = Arrival::new(prepared, options)?;
    let team = arrival.team.clone();
    team.conclude(arrival.open(prepared, options, observer).and_then(Run::finish))
}

struct Run<'a> {
    prepared: &'a Prepared,
    options: &'a RunOptions<'a>,
    observer: &'a dyn Observer,
    team: Team,
    unit: Unit,
    /// Only the first rank writes.
    folder: Option<RunFolder>,
    trainer: Trainer,
    position: Position,
    total_steps: u64,
    /// The step of the latest checkpoint, or 0.
    saved_step: u64,
    /// The bad samples that any rank has met, after a sampled scan.
    bad_places: BTreeSet<Option<String>>,
}

impl Run<'_> {
    fn finish(mut self) -> Result<Outcome> {
        let (prepared, resumed_at, total_steps) =
            (self.prepared, self.position.step, self.total_steps);
        let last_step = self.options.stop_after.map_or(total_steps, |step| step.min(total_steps));
        let mut metrics = None;
        if resumed_at < last_step {
            let log = self
                .folder
                .as_ref()
                .map(|folder| folder.begin(prepared, resumed_at))
                .transpose()?;
            let (threads, device) = (rayon::current_num_threads(), self.unit.name().to_owned());
            let execution = self.trainer.state.engine.execution;
            self.observer.started(&Start {
                resumed_at,
                last_step,
                total_steps,
                threads,
                device,
                execution,
            });
            let mut samples = prepared.dataset.training();
            let deals =
                self.trainer.deals(self.position.samples).take((last_step - resumed_at) as usize);
            let shares = deals.flat_map(|(batch, deal)| deal.micro_batches(batch.start));
            let batches = shares.map(move |numbers| samples.batch(numbers));
            metrics =
                std::thread::scope(|scope| self.train(prefetch(scope, batches), log, last_step))?;
        }
        let step = self.position.step;
        let ending = match step {
            _ if step >= total_steps => Ending::Finished,
            _ if step >= last_step => Ending::Stopped,
            _ => Ending::Interrupted,
        };
        let has_just_finished = ending == Ending::Finished && metrics.is_some();
        let answers = if has_just_finished { self.trainer.answers(prepared)? } else { Vec::new() };
        let checkpoint = checkpoint_path(self.options.out, step).display().to_string();
        Ok(Outcome {
            ending,
            step,
            total_steps: total_steps.max(step),
            checkpoint,
            metrics,
            answers,
        })
    }

    fn train(
        &mut self,
        mut micro_batches: impl Iterator<Item = Result<Vec<Sample>>>,
        mut log: Option<MetricsLog>,
        last_step: u64,
    ) -> Result<Option<StepMetrics>> {
        let plan = &self.prepared.plan;
        let interrupted = (self.options.watch_interruptions)()?;
        let (mut step_started, mut last_save) = (Instant::now(), Instant::now());
        for (step, deal) in
            (self.position.step + 1..=last_step).zip(self.trainer.deals(self.position.samples))
        {
            let is_due = |every: Option<u64>| every.is_some_and(|every| step.is_multiple_of(every));

            let mut metrics = self.learn(&mut micro_batches, deal, step, step_started)?;
            if is_due(plan.eval.every) || step == self.total_steps {
                metrics.val_loss = self.measure(HeldOut::Validation, plan.eval.max_samples)?;
            }
            if step == self.total_steps {
                metrics.test_loss = self.measure(HeldOut::Test, None)?;
            }
            log.iter_mut().try_for_each(|log| log.append(&metrics))?;
            self.observer.stepped(&metrics);
            let excess = self.tell_bad_samples()?.filter(|_| step < self.total_steps);

            // Signals and clocks differ between ranks, and all must decide alike.
            let is_leaving = excess.is_some()
                || self.team.any(step == last_step || interrupted.load(Ordering::Relaxed))?;
            let minutes = last_save.elapsed().as_secs_f64() / 60.0;
            let is_overdue = plan.checkpoint.every_minutes.is_some_and(|limit| minutes >= limit);
            if is_leaving || is_due(plan.checkpoint.every) || self.team.any(is_overdue)? {
                log.iter().try_for_each(MetricsLog::sync)?;
                self.save()?;
                last_save = Instant::now();
            }
            if is_leaving {
                return excess.map_or(Ok(Some(metrics)), |problem| Err(problem.into()));
            }
            step_started = Instant::now();
        }
        Ok(None)
    }

    /// One optimizer step.
    fn learn(
        &mut self,
        micro_batches: &mut impl Iterator<Item = Result<Vec<Sample>>>,
        (samples, deal): (Range<u64>, Deal),
        step: u64,
        started: Instant,
    ) -> Result<StepMetrics> {
        let dataset = &self.prepared.dataset;
        let ended = || Err(Problem::error(Code::Internal, "the batches ended early").into());
        let own = (0..deal.passes as usize).map(|_| micro_batches.next().unwrap_or_else(ended));
        let gradient = self.trainer.backward(own, dataset.supervised_in(samples.clone()), step)?;
        let Gradient { loss, norm: grad_norm, tokens: step_tokens, .. } = gradient;
        self.require_finite(loss.is_finite(), &format!("the loss of step {step} is {loss}"))?;
        self.require_finite(
            grad_norm.is_finite(),
            &format!("the gradient norm of step {step} is {grad_norm}"),
        )?;
        let lr = self.position.schedule.at(step);
        self.trainer.update(step, lr, &gradient)?;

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
            routing: gradient.routing,
        })
    }

    /// Returns the error for too many of them.
    fn tell_bad_samples(&mut self) -> Result<Option<Problem>> {
        let Prepared { plan, dataset, .. } = self.prepared;
        if dataset.is_sampled() {
            for fault in self.team.exchange(dataset.take_late_faults())?.into_iter().flatten() {
                if self.bad_places.insert(fault.at.clone()) {
                    self.observer.problem(&fault);
                }
            }
        }
        let (met, most) = (self.bad_places.len() as u64, plan.data.max_bad_samples);
        let message = format!(
            "{met} samples were bad, and the limit is {most}, so the run saved and stopped"
        );
        let hint =
            "raise the limit and resume, or build without `data.scan_samples` to find them all";
        Ok((met > most).then(|| {
            Problem::error(Code::BadSample, message).at("data.max_bad_samples").hint(hint)
        }))
    }

    fn measure(&self, part: HeldOut, limit: Option<u64>) -> Result<Option<f64>> {
        let loss = self.trainer.mean_loss(self.prepared, part, limit)?;
        let fault = format!("the held-out loss after step {} is not finite", self.position.step);
        self.require_finite(loss.is_none_or(f64::is_finite), &fault).map(|()| loss)
    }

    fn save(&mut self) -> Result<()> {
        let step = self.position.step;
        self.require_finite(
            self.trainer.weights_are_finite()?,
            &format!("the weights overflowed in step {step}"),
        )?;
        let path = checkpoint_path(self.options.out, step);
        Checkpoint::save(&path, self.prepared, &self.trainer, self.position)?;
        self.saved_step = step;
        self.observer.saved(&path);
        let pruning = self.folder.as_ref().zip(self.prepared.plan.checkpoint.keep);
        pruning.map_or(Ok(()), |(folder, keep)| folder.prune(keep))
    }

    fn require_finite(&self, is_finite: bool, fault: &str) -> Result<()> {
        if is_finite {
            return Ok(());
        }
        let kept = match self.saved_step {
            0 => "no checkpoint had been saved".to_owned(),
            step => {
                format!(
                    "the last checkpoint is {}",
                    checkpoint_path(self.options.out, step).display()
                )
            }
        };
        Err(Problem::error(Code::NonFinite, format!("{fault}, so the run stopped; {kept}"))
            .hint("lower `optimizer.lr` or lengthen the warmup, and train in a new folder")
            .into())
    }
}
