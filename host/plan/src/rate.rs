//! The run's length and its learning rate at each step.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use crate::schema::{Optimizer, ScheduleKind, Train};
use crate::{Code, Problem, Problems};

/// The number of optimizer steps, given the training samples in one epoch.
pub fn total_steps(train: &Train, samples_per_epoch: u64) -> u64 {
    train.steps.unwrap_or_else(|| {
        let samples = train.epochs.unwrap_or(0.0) * samples_per_epoch as f64;
        let (mut steps, mut done) = (0, 0);
        while let (batch, Some(until)) = stage_after(train, done)
            && (done as f64) < samples
        {
            let count = round_up((samples.min(until as f64) - done as f64) / batch as f64).max(1);
            steps += count;
            done += count * batch;
        }
        (steps + round_up((samples - done as f64).max(0.0) / train.global_batch as f64)).max(1)
    })
}

/// The samples that the first `steps` steps take.
pub fn samples_in(train: &Train, mut steps: u64) -> u64 {
    let mut done = 0;
    while steps > 0 {
        let (batch, until) = stage_after(train, done);
        let count = until.map_or(steps, |until| (until - done).div_ceil(batch).min(steps));
        steps -= count;
        done += count * batch;
    }
    done
}

/// The global batch of the step that follows `samples` samples.
pub fn batch_after(train: &Train, samples: u64) -> u64 {
    stage_after(train, samples).0
}

/// That batch, and the number of samples from which the next is larger, unless it is full.
fn stage_after(train: &Train, samples: u64) -> (u64, Option<u64>) {
    let full = train.global_batch as u64;
    let Some(ramp) = train.rampup.filter(|ramp| samples < ramp.samples) else {
        return (full, None);
    };
    let start = ramp.start as u64;
    let increment = ramp.increment as u64;
    let stages = (full.saturating_sub(start) / increment).max(1);
    let stage = samples * stages / ramp.samples;
    (full.min(start + increment * stage), Some(((stage + 1) * ramp.samples).div_ceil(stages)))
}

/// Rounds up, without letting 0.07 × 100 = 7.000000000000001 become 8.
pub fn round_up(number: f64) -> u64 {
    (number - 1e-9).ceil() as u64
}

/// A schedule with its ratios resolved. A checkpoint stores it, so a resumed run keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateCurve {
    kind: ScheduleKind,
    peak: f64,
    minimum: f64,
    warmup_steps: u64,
    constant_steps: u64,
    total_steps: u64,
}

impl RateCurve {
    pub fn new(optimizer: &Optimizer, total_steps: u64) -> Self {
        let schedule = &optimizer.schedule;
        let warmup_share = schedule.warmup_ratio.unwrap_or(0.0) * total_steps as f64;
        Self {
            kind: schedule.kind,
            peak: optimizer.lr,
            minimum: schedule.min_lr.unwrap_or(schedule.min_lr_ratio.unwrap_or(0.0) * optimizer.lr),
            warmup_steps: schedule.warmup_steps.unwrap_or(round_up(warmup_share)),
            constant_steps: schedule.constant_steps,
            total_steps,
        }
    }

    /// The rate of `step`, counted from 1. The formulas are NeMo's.
    pub fn at(&self, step: u64) -> f64 {
        let done = step.saturating_sub(1) as f64;
        let warmup = self.warmup_steps as f64;
        let decay_end = self.total_steps.saturating_sub(self.constant_steps) as f64;
        let has_tail = self.constant_steps > 0;
        if done <= warmup && warmup > 0.0 {
            let share = if has_tail { done / warmup } else { (done + 1.0) / (warmup + 1.0) };
            return self.peak * share;
        }
        let progress = ((done - warmup) / (decay_end - warmup).max(1.0)).min(1.0);
        let above_minimum = |share: f64| self.minimum + (self.peak - self.minimum) * share;
        match self.kind {
            _ if has_tail && done >= decay_end => self.minimum,
            ScheduleKind::Constant => self.peak,
            ScheduleKind::Cosine => above_minimum((1.0 + (PI * progress).cos()) / 2.0),
            ScheduleKind::Linear => above_minimum(1.0 - progress),
            ScheduleKind::InverseSqrt => {
                (self.peak / ((done + 1.0) / (warmup + 1.0)).sqrt()).max(self.minimum)
            }
        }
    }

    /// What to tell a user who has shortened the run.
    pub fn kept_for(&self, total_steps: u64) -> Option<Problem> {
        let message = format!(
            "the run now has {total_steps} steps and keeps its schedule for {}, ending at a rate of {:.2e}",
            self.total_steps,
            self.at(total_steps)
        );
        let hint = "for a schedule over the new length, train in a new folder";
        (total_steps < self.total_steps)
            .then(|| Problem::note(Code::KeptSchedule, message).hint(hint))
    }

    /// Checks that the warmup and the tail fit in the run.
    pub fn check(&self, problems: &mut Problems) {
        let Self { warmup_steps: warmup, constant_steps: tail, total_steps: total, .. } = *self;
        let problem = if warmup + tail > total {
            let phases = match tail {
                0 => format!("{warmup} warmup steps"),
                _ => format!("{warmup} warmup steps and {tail} constant steps"),
            };
            Problem::error(Code::WarmupTooLong, format!("{phases} do not fit in a run of {total}"))
        } else if warmup == total && total > 1 {
            let message = format!("the warmup takes all {total} steps, so the rate never peaks");
            Problem::warning(Code::WarmupTooLong, message)
        } else {
            return;
        };
        let hint =
            "lengthen the run, or set `optimizer.schedule.warmup_ratio`, which scales with it";
        problems.push(problem.at("optimizer.schedule").hint(hint));
    }
}
