//! Completes a preference run's reference, for the steps that this process will take.

use std::time::{Duration, Instant};

use recipec_data::{HeldOut, Prepared};
use recipec_plan::{Result, identity};
use recipec_store::{Environment, Task, layout};

use super::RunOptions;
use crate::engine::Engine;
use crate::position::Position;
use crate::ranks::global_batches;
use crate::reference::Reference;
use crate::replica::Replica;
use crate::run_folder::RunFolder;
use crate::scoring::Scoring;
use crate::starting_weights::StartingWeights;

const SAVE_EVERY: Duration = Duration::from_secs(300);

pub(super) fn starting_model(
    Prepared { plan, inputs, .. }: &Prepared,
    engine: &Engine,
    environment: Environment,
) -> Result<Replica> {
    let weights = StartingWeights::open(&plan.model, plan.train.seed, inputs, None, environment)?;
    Replica::starting(&plan.model, &plan.optimizer, engine.clone(), |spec| weights.load(spec))
}

/// With the starting model, if that had to be loaded. All ranks call this together.
pub(super) fn complete_reference(
    prepared: &Prepared,
    options: &RunOptions,
    (engine, folder): (&Engine, Option<&RunFolder>),
    (position, total_steps): (Position, u64),
) -> Result<(Reference, Option<Replica>)> {
    let Prepared { plan, dataset, .. } = prepared;
    let is_over = position.step >= total_steps && !position.is_unmeasured;
    if is_over || !plan.preference().is_some_and(|settings| settings.loss.has_reference()) {
        return Ok(Default::default());
    }
    let path = folder.map_or(options.out, RunFolder::path).join(layout::REFERENCE);
    let origin = format!("{} {:?}", identity::of_start(plan), engine.execution.precision);
    let mut reference = Reference::read(&path, &origin, &engine.team)?;

    let held_out = [(HeldOut::Validation, plan.eval.max_samples), (HeldOut::Test, None)]
        .map(|(part, limit)| dataset.held_out_preferences(part, limit, plan.train.global_batch));
    let steps =
        options.stop_after.unwrap_or(total_steps).min(total_steps).saturating_sub(position.step);
    let training = || {
        global_batches(&plan.train, position.samples, dataset.samples_in_run(&plan.train))
            .take(steps as usize)
    };
    let held_out_records: u64 = held_out.iter().flatten().map(|batch| batch.records).sum();
    let records =
        held_out_records + training().map(|numbers| numbers.end - numbers.start).sum::<u64>();
    let batches = held_out
        .into_iter()
        .flatten()
        .chain(training().map(|numbers| dataset.training_preferences(numbers)));

    let save = |reference: &Reference| {
        folder.map_or(Ok(()), |folder| {
            folder.establish(prepared).and_then(|()| reference.write(&path, &origin))
        })
    };
    let (mut model, mut task, mut last_save, mut unreported) = (None, None, Instant::now(), 0);
    for batch in batches {
        engine.team.progress();
        unreported += batch.records;
        if reference.lacks(&batch).is_empty() {
            continue;
        }
        let scorer = match &model {
            Some(model) => model,
            None => model.insert(starting_model(prepared, engine, options.environment)?),
        };
        let task = task.get_or_insert_with(|| {
            Task::of_records(
                options.environment.progress,
                "scoring the answers with the starting model",
                records,
            )
        });
        reference.add(Scoring { scorer, dataset, settings: &plan.train }, &batch)?;
        task.advance(std::mem::take(&mut unreported));
        if last_save.elapsed() > SAVE_EVERY {
            save(&reference)?;
            last_save = Instant::now();
        }
    }
    model.iter().try_for_each(|_| save(&reference))?;
    Ok((reference, model))
}
