//! Checks a stored plan, hand-edited or not, as thoroughly as a fresh one.

use std::path::Path;

use recipec_data::{Dataset, Prepared, export, read_json};
use recipec_plan::estimate::{Graphs, Job, stated_memory};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::schema::{Model, Quantize};
use recipec_plan::wording::listed;
use recipec_plan::{Code, Plan, Problem, Problems, Result, lower};
use recipec_store::inputs::{Binding, Inputs};
use recipec_store::{Environment, files};
use recipec_weights::peft::StoredAdapter;
use recipec_weights::{OpenPickle, list_exceptions};

use crate::earlier_runs::{check_earlier_runs, model_of_run};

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

pub(crate) fn check_weights(
    plan: &mut Plan,
    inputs: &Inputs,
    environment: Environment,
    open_pickle: OpenPickle,
    problems: &mut Problems,
) {
    // The shapes of a faulty graph are guesses.
    if plan.models().any(|model| lower(model).problems.has_errors()) {
        return;
    }
    problems.recover(settle_quantization(&mut plan.model, inputs, open_pickle, environment));
    for model in plan.models() {
        recipec_weights::check(model, inputs, open_pickle, environment.progress, problems);
        problems.recover(check_earlier_runs(model, inputs));
        problems.recover(check_adapter(model, inputs, environment));
    }
}

/// An adapter is small enough to read whole.
fn check_adapter(model: &Model, inputs: &Inputs, environment: Environment) -> Result<()> {
    let specs = lower(model).parameters;
    let adapter = StoredAdapter::open(model, &specs, inputs, environment)?;
    adapter.iter().try_for_each(|it| specs.iter().try_for_each(|spec| it.load(spec).map(drop)))
}

/// Checks a plan against its weights and its data.
pub(crate) fn prepare(
    mut plan: Plan,
    mut inputs: Inputs,
    environment: Environment,
    open_pickle: OpenPickle,
    problems: &mut Problems,
) -> Option<Prepared> {
    check_weights(&mut plan, &inputs, environment, open_pickle, problems);
    let dataset = Dataset::open(&plan, &mut inputs, environment, problems)?;
    plan.skipped = dataset.skipped().to_vec();
    if let Ok(Some(available)) = stated_memory(&plan.parallel) {
        let heaviest = dataset.heaviest(&plan.train);
        let graphs = Graphs::of(&plan);
        let job = Job::of_plan(&plan, &graphs, true, &heaviest);
        problems.extend(job.misfit(available).map(|problem| problem.at("parallel.memory")));
    }
    Some(Prepared { plan, inputs, dataset })
}

/// Writes the lists of what keeps plain scales, or stays unquantized.
fn settle_quantization(
    model: &mut Model,
    inputs: &Inputs,
    open_pickle: OpenPickle,
    environment: Environment,
) -> Result<()> {
    if model.quantize.is_none() {
        return Ok(());
    }
    let mut settings = model.quantize.insert(Quantize::default()).clone();
    let specs = lower(model).parameters;
    for pretrained in &model.pretrained {
        let Some(pinned) = inputs.only(&pretrained.input) else { continue };
        if let Some(stored) = &pretrained.stored {
            list_exceptions(
                &mut settings,
                &specs,
                (pretrained, stored, pinned),
                open_pickle,
                environment.progress,
            )?;
        } else if let Some(earlier) = model_of_run(pinned)?.quantize {
            settings.plain_scales.extend(earlier.plain_scales);
            settings.unquantized.extend(earlier.unquantized);
        }
    }
    model.quantize = Some(settings);
    Ok(())
}
