//! Checks a stored plan, hand-edited or not, as thoroughly as a fresh one.

use std::path::Path;

use recipec_data::inputs::{Binding, Inputs};
use recipec_data::{Dataset, Environment, Prepared, files, read_json};
use recipec_plan::estimate::{Job, stated_memory};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::{Plan, Problems, Result};

/// `copies` rebind inputs, and `settings` may change execution settings. No guest runs.
pub fn verify(
    path: &Path,
    copies: &[Binding],
    settings: &[Setting],
    environment: Environment,
    problems: &mut Problems,
) -> Result<Prepared> {
    let prepared = read_json(path, problems).and_then(|mut document| {
        overrides::apply_execution(settings, &mut document, problems);
        let plan = Plan::from_json(document, problems)?;
        let inputs = problems.recover(Inputs::verify(
            &plan.inputs,
            files::parent(path),
            copies,
            environment,
        ))?;
        prepare(plan, inputs, environment, problems)
    });
    problems.require(prepared)
}

/// Checks a plan against its weights and its data.
pub(crate) fn prepare(
    mut plan: Plan,
    mut inputs: Inputs,
    environment: Environment,
    problems: &mut Problems,
) -> Option<Prepared> {
    recipec_model::stored::check(&plan.model, &inputs, environment.progress, problems);
    let dataset = Dataset::open(&plan, &mut inputs, environment, problems)?;
    plan.skipped = dataset.skipped().to_vec();
    if let Ok(Some(available)) = stated_memory(&plan.parallel) {
        let heaviest = dataset.heaviest(&plan.train);
        let job = Job::new(&plan.model, (&plan.train, &plan.parallel), true, &heaviest);
        problems.extend(job.misfit(available).map(|problem| problem.at("parallel.memory")));
    }
    Some(Prepared { plan, inputs, dataset })
}
