//! Checks a stored plan, hand-edited or not, as thoroughly as a fresh one.

use std::path::Path;

use recipec_data::{Dataset, Prepared, export, read_json, read_plan};
use recipec_plan::estimate::{Job, stated_memory};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::Pretrained;
use recipec_plan::wording::listed;
use recipec_plan::{Code, Plan, Problem, Problems, Result, lower};
use recipec_store::inputs::{Binding, Inputs};
use recipec_store::{Environment, files, layout};
use recipec_weights::OpenPickle;

/// `copies` rebind inputs, and `settings` may change execution settings. No guest runs.
pub fn verify(
    path: &Path,
    copies: &[Binding],
    settings: &[Setting],
    environment: Environment,
    open_pickle: OpenPickle,
    problems: &mut Problems,
) -> Result<Prepared> {
    let prepared = read_json(path, problems).and_then(|mut document| {
        overrides::apply_execution(settings, &mut document, problems);
        let plan = recipec_plan::from_json(document, problems)?;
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
        prepare(plan, inputs, environment, open_pickle, problems)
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
    open_pickle: OpenPickle,
    problems: &mut Problems,
) -> Option<Prepared> {
    let graph = lower(&plan.model);
    // The shapes of a faulty graph are guesses.
    if !graph.problems.has_errors() {
        recipec_weights::check(&plan.model, &inputs, open_pickle, environment.progress, problems);
        for pretrained in plan.model.pretrained.iter().filter(|it| it.stored.is_none()) {
            problems.recover(check_run(pretrained, &inputs, &graph.parameters));
        }
    }
    let dataset = Dataset::open(&plan, &mut inputs, environment, problems)?;
    plan.skipped = dataset.skipped().to_vec();
    if let Ok(Some(available)) = stated_memory(&plan.parallel) {
        let heaviest = dataset.heaviest(&plan.train);
        let job = Job::new(&graph, (&plan.train, &plan.optimizer, &plan.parallel), true, &heaviest);
        problems.extend(job.misfit(available).map(|problem| problem.at("parallel.memory")));
    }
    Some(Prepared { plan, inputs, dataset })
}

/// That an earlier run has each parameter that is taken from it.
fn check_run(pretrained: &Pretrained, inputs: &Inputs, specs: &[ParameterSpec]) -> Result<()> {
    let Some(pinned) = inputs.only(&pretrained.input) else { return Ok(()) };
    let plan =
        read_plan(&pinned.folder_with(&layout::CHECKPOINT_FILES)?.path().join(layout::PLAN))?;
    let earlier = lower(&plan.model).parameters;
    let is_there = |spec: &ParameterSpec| {
        earlier.iter().any(|old| {
            old.name == spec.name
                && old.shape[0] == spec.shape[0] - spec.added_rows
                && old.shape[1..] == spec.shape[1..]
        })
    };
    let Some(spec) = specs.iter().find(|spec| spec.comes_from(pretrained) && !is_there(spec))
    else {
        return Ok(());
    };
    let problem = Problem::error(
        Code::WeightMismatch,
        format!("the earlier run has no `{}` of shape {:?}", spec.name, spec.shape),
    );
    Err(problem
        .at(format!("inputs.{}", pretrained.input))
        .hint("keep the model as that run had it")
        .into())
}
