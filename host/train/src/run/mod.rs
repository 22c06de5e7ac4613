//! The outer training loop.

mod features;
mod measuring;
mod observer;
mod opening;
mod referencing;
mod resuming;
mod saving;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use recipec_data::{Prepared, Sample, prefetch};
use recipec_plan::{Code, Problem, Result};
use recipec_report::{Journal, StepMetrics, expert_load, read_metrics, record_answers};
use recipec_store::Environment;

pub use self::observer::{Ending, Observer, Outcome, Start};
use self::opening::Arrival;
pub use self::opening::check_fit;
use crate::devices::Unit;
use crate::position::Position;
use crate::profile::Profile;
use crate::ranks::{Deal, Team, global_batches};
use crate::run_folder::RunFolder;
use crate::{Gradient, Hardware, Place, Report, Trainer};

pub struct RunOptions<'a> {
    pub out: &'a Path,
    pub environment: Environment<'a>,
    pub hardware: Hardware,
    pub place: Place,
    /// With several ranks, a failure is told here and ends the process.
    pub report: Report,
    pub stop_after: Option<u64>,
    pub is_profiled: bool,
    /// Called just before the first step. Once its flag is set, the run saves after the current
    /// step and returns.
    pub watch_interruptions: fn() -> Result<Arc<AtomicBool>>,
}

/// Trains, or resumes, the run in `options.out`. Every rank calls this.
pub fn run(prepared: &Prepared, options: &RunOptions, observer: &dyn Observer) -> Result<Outcome> {
    let arrival = Arrival::new(prepared, options)?;
    let team = arrival.team.clone();
    team.conclude(arrival.open(prepared, options, observer).and_then(|mut run| {
        run.finish()
            .map_err(|problems| run.folder.iter().fold(problems, |all, it| it.explained(all)))
    }))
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
    profile: Option<Profile>,
}

impl Run<'_> {
    fn finish(&mut self) -> Result<Outcome> {
        self.catch_up_on_measuring()?;
        let (resumed_at, mut answers) = (self.position.step, Vec::new());
        let metrics = if self.ending() == Ending::Interrupted {
            let begin = |folder: &RunFolder| folder.begin(self.prepared, self.position.step);
            let mut journal = self.folder.as_ref().map(begin).transpose()?;
            let trained = self.take_steps(&mut journal).and_then(|last| {
                if self.is_complete() {
                    answers = self.trainer.answers(self.prepared)?;
                }
                Ok(last)
            });
            let closed = journal.map_or(Ok(()), |journal| journal.close(self.prepared, &answers));
            trained.and_then(|last| closed.map(|()| last))?
        } else {
            // Answering comes after the last save, so a kill may have cut it short.
            if self.is_complete() {
                answers = self.trainer.answers(self.prepared)?;
            }
            if !answers.is_empty() {
                record_answers(self.options.out, self.prepared, &answers)?;
            }
            self.folder
                .iter()
                .try_for_each(|folder| folder.tidy(&self.prepared.plan, &self.position))?;
            read_metrics(self.options.out)?.find(|metrics| metrics.step == resumed_at)
        };
        let step = self.position.step;
        let first = self.folder.as_ref().and_then(|it| read_metrics(it.path()).ok()?.next());
        Ok(Outcome {
            ending: self.ending(),
            resumed_at,
            step,
            total_steps: self.total_steps.max(step),
            checkpoint: self.checkpoint_name(step).display().to_string(),
            metrics,
            initial_val_loss: first.and_then(|first| first.initial_val_loss),
            answers,
            profile: self.profile.iter().flat_map(Profile::rows).collect(),
        })
    }

    /// Each global batch to come, and this rank's share of it.
    fn deals(&self) -> impl Iterator<Item = (Range<u64>, Deal)> + use<> {
        let Prepared { plan, dataset, .. } = self.prepared;
        let (micro_batch, seat) = (plan.train.micro_batch, self.team.seat());
        global_batches(&plan.train, self.position.samples, dataset.samples_in_run(&plan.train)).map(
            move |batch| (batch.clone(), Deal::new(batch.end - batch.start, micro_batch, seat)),
        )
    }

    fn last_step(&self) -> u64 {
        self.options.stop_after.map_or(self.total_steps, |step| step.min(self.total_steps))
    }

    /// What it would be if the run left off here.
    fn ending(&self) -> Ending {
        match self.position.step {
            step if step >= self.total_steps => Ending::Finished,
            _ if self.position.is_out_of_patience(&self.prepared.plan.eval) => Ending::StoppedEarly,
            step if step >= self.last_step() => Ending::Stopped,
            _ => Ending::Interrupted,
        }
    }

    fn is_complete(&self) -> bool {
        matches!(self.ending(), Ending::Finished | Ending::StoppedEarly)
    }

    fn take_steps(&mut self, journal: &mut Option<Journal>) -> Result<Option<StepMetrics>> {
        let initial_val_loss = match self.initial_val_loss()? {
            Ok(loss) => loss,
            Err(shortage) => return self.save_and_fail(journal, shortage),
        };
        let resumed_at = self.position.step;
        let last_step = self.last_step();
        self.observer.started(&Start {
            resumed_at,
            last_step,
            total_steps: self.total_steps,
            threads: rayon::current_num_threads(),
            device: self.unit.name().to_owned(),
            execution: self.trainer.model.state.engine.execution,
        });
        let mut samples = self.prepared.dataset.training();
        let deals = self.deals().take((last_step - resumed_at) as usize);
        let shares = deals.flat_map(|(batch, deal)| deal.micro_batches(batch.start));
        let batches = shares.map(move |numbers| samples.batch(numbers));
        std::thread::scope(|scope| self.train(prefetch(scope, batches), initial_val_loss, journal))
    }

    fn train(
        &mut self,
        mut micro_batches: impl Iterator<Item = Result<Vec<Sample>>>,
        mut initial_val_loss: Option<f64>,
        journal: &mut Option<Journal>,
    ) -> Result<Option<StepMetrics>> {
        let plan = &self.prepared.plan;
        let interrupted = (self.options.watch_interruptions)()?;
        let mut step_started = Instant::now();
        let mut last_save = Instant::now();
        for (step, deal) in (self.position.step + 1..).zip(self.deals()) {
            let is_due = |every: Option<u64>| every.is_some_and(|every| step.is_multiple_of(every));

            let mut metrics = match self.learn(&mut micro_batches, deal, step, step_started)? {
                Ok(metrics) => metrics,
                Err(shortage) => return self.save_and_fail(journal, shortage),
            };
            metrics.initial_val_loss = initial_val_loss.take();
            let measured = self.measure_what_is_due()?;
            metrics.add_held_out(measured.clone().unwrap_or_default());
            journal.iter_mut().try_for_each(|journal| journal.append(&metrics))?;
            self.observer.stepped(&metrics);
            if let Err(shortage) = measured {
                return self.save_and_fail(journal, shortage);
            }
            if let Some(excess) = self.tell_bad_samples()?.filter(|_| !self.is_complete()) {
                return self.save_and_fail(journal, excess.into());
            }

            // Signals and clocks differ between ranks, and all must decide alike.
            let has_ended = self.ending() != Ending::Interrupted;
            let is_leaving = self.team.any(has_ended || interrupted.load(Ordering::Relaxed))?;
            let is_best = plan.checkpoint.keep_best
                && self.position.best.is_some_and(|best| best.step == step);
            let minutes = last_save.elapsed().as_secs_f64() / 60.0;
            let is_overdue = plan.checkpoint.every_minutes.is_some_and(|limit| minutes >= limit);
            if is_leaving
                || is_best
                || is_due(plan.checkpoint.every)
                || self.team.any(is_overdue)?
            {
                self.save(journal)?;
                last_save = Instant::now();
            }
            if is_leaving {
                return Ok(Some(metrics));
            }
            step_started = Instant::now();
        }
        Ok(None)
    }

    /// One optimizer step, unless some rank has no samples or no memory for it.
    fn learn(
        &mut self,
        micro_batches: &mut impl Iterator<Item = Result<Vec<Sample>>>,
        (samples, deal): (Range<u64>, Deal),
        step: u64,
        started: Instant,
    ) -> Result<Result<StepMetrics>> {
        let dataset = &self.prepared.dataset;
        let ended = || Err(Problem::error(Code::Internal, "the batches ended early").into());
        self.profile.iter().for_each(Profile::begin_step);
        if let Err(shortage) = self.trainer.begin_batch(dataset, samples.clone())? {
            return Ok(Err(shortage));
        }
        let mut data_wait_s = 0.0;
        let own = (0..deal.passes as usize).map(|_| {
            let asked = Instant::now();
            let samples = micro_batches.next().unwrap_or_else(ended);
            data_wait_s += asked.elapsed().as_secs_f64();
            samples
        });
        let expected = dataset.supervised_in(samples.clone());
        let gradient = match self.trainer.backward(own, expected, step)? {
            Ok(gradient) => gradient,
            Err(shortage) => return Ok(Err(shortage)),
        };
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
        let seconds = started.elapsed().as_secs_f64();
        self.profile.iter_mut().for_each(|profile| profile.end_step(seconds, data_wait_s));
        Ok(Ok(StepMetrics {
            step,
            loss,
            grad_norm,
            lr,
            tokens: self.position.tokens,
            tokens_per_s: step_tokens as f64 / seconds,
            flops_per_s: gradient.flops / seconds,
            data_wait_s,
            time: recipec_report::now(),
            initial_val_loss: None,
            val_loss: None,
            test_loss: None,
            named: gradient.metrics,
            expert_load: expert_load(&gradient.selections),
        }))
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
        let met = self.bad_places.len() as u64;
        let most = plan.data.max_bad_samples;
        let message = format!(
            "{met} samples were bad, and the limit is {most}, so the run saved and stopped"
        );
        let hint =
            "raise the limit and resume, or build without `data.scan_samples` to find them all";
        Ok((met > most).then(|| {
            Problem::error(Code::BadSample, message).at("data.max_bad_samples").hint(hint)
        }))
    }

    fn require_finite(&self, is_finite: bool, fault: &str) -> Result<()> {
        if is_finite {
            return Ok(());
        }
        let kept = match self.saved_step {
            0 => "no checkpoint had been saved".to_owned(),
            step => format!("the last checkpoint is {}", self.checkpoint_name(step).display()),
        };
        Err(Problem::error(Code::NonFinite, format!("{fault}, so the run stopped; {kept}"))
            .hint("lower `optimizer.lr` or lengthen the warmup, and train in a new folder")
            .into())
    }
}
