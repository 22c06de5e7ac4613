//! Checks a stored plan, hand-edited or not, as thoroughly as a fresh one.

use std::path::Path;

use recipec_data::inputs::{Binding, Inputs};
use recipec_data::{Dataset, Environment, Prepared, export, files, read_json};
use recipec_plan::estimate::{Job, stated_memory};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Plan, Problem, Problems, Result};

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
        let foreign = problems.recover(foreign_code(&plan, &inputs))?;
        problems.extend(foreign.map(|it| {
            it.into_warning().hint("distrust this plan; an export leaves that code out")
        }));
        prepare(plan, inputs, environment, problems)
    });
    problems.require(prepared)
}

/// The error for code that the plan would put into an export, and its model lacks.
pub(crate) fn foreign_code(plan: &Plan, inputs: &Inputs) -> Result<Option<Problem>> {
    let models = plan.model.pretrained.iter().filter_map(|it| inputs.only(&it.input)?.location());
    let code = export::foreign_code(plan, &Vec::from_iter(models))?;
    let message = format!(
        "the plan holds code that is not the bound model's: {}",
        listed(code.iter().map(ToString::to_string))
    );
    let hint = "distrust this recipe; if the code is yours, put it in the model's folder";
    Ok((!code.is_empty())
        .then(|| Problem::error(Code::ExportedCode, message).at("model.export").hint(hint)))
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
