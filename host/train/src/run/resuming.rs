//! Takes up a run at a checkpoint, under settings that may have changed since.

use recipec_data::{HeldOut, Prepared};
use recipec_plan::rate::{RateCurve, total_steps};
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::layout;

use super::RunOptions;
use crate::checkpoint::Checkpoint;
use crate::engine::Engine;
use crate::objective::{LOSS, Objective};
use crate::position::{Best, Position};
use crate::replica::Replica;
use crate::saved::checkpoint_path;
use crate::scoring::Scoring;
use crate::snapshot;

/// All ranks call this together.
pub(super) fn resume(
    checkpoint: Checkpoint,
    prepared: &Prepared,
    options: &RunOptions,
    (engine, objective): (&Engine, &dyn Objective),
    problems: &mut Problems,
) -> Result<(Position, Replica)> {
    let Prepared { plan, dataset, .. } = prepared;
    let mut position = checkpoint.position();
    let [earlier_length, length] = [&checkpoint.plan()?, plan]
        .map(|plan| total_steps(&plan.train, dataset.samples_per_epoch()));
    if length > earlier_length {
        position.schedule = RateCurve::new(&plan.optimizer, length);
    }
    if position.step < length {
        problems.extend(position.schedule.kept_for(length));
    } else if position.step > length {
        let message =
            format!("the run is at step {} already, beyond the {length} asked for", position.step);
        problems.push(Problem::note(Code::NoEffect, message).hint("to go on, raise `train.steps`"));
    }

    let samples = dataset.measured_samples(HeldOut::Validation, plan.eval.max_samples);
    let will_measure = position.step < length || position.is_unmeasured;
    if let Some(best) = position.best.filter(|best| will_measure && best.samples != samples) {
        let val_loss = measure_again(best.step, prepared, options, (engine, objective))?;
        position.best =
            val_loss.map(|val_loss| Best { val_loss, samples, measurements_since: 0, ..best });
    }
    Ok((position, snapshot::resume(checkpoint, prepared, engine, options.environment)?))
}

/// Losses over other samples do not compare. `None` if that step has no checkpoint.
fn measure_again(
    step: u64,
    prepared: &Prepared,
    options: &RunOptions,
    (engine, objective): (&Engine, &dyn Objective),
) -> Result<Option<f64>> {
    let folder = checkpoint_path(options.out, step);
    let team = &engine.team;
    let is_sound = team.decided_by_first(|| {
        layout::keep(&folder, "This was the best checkpoint before `eval.max_samples` changed.");
        Ok(Checkpoint::open(&folder).and_then(|best| best.verify(|| team.progress())).is_ok())
    })?;
    if !is_sound {
        return Ok(None);
    }
    let model =
        snapshot::resume(Checkpoint::open(&folder)?, prepared, engine, options.environment)?;
    let Prepared { plan, dataset, .. } = prepared;
    let scoring = Scoring { scorer: &model, dataset, settings: &plan.train };
    Ok(objective.measure(scoring, HeldOut::Validation, plan.eval.max_samples)??.remove(LOSS))
}
