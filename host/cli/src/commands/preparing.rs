//! From a recipe or a stored plan to one that is ready to run.

use std::path::{Path, PathBuf};

use recipec_compiler::Arguments;
use recipec_data::text::Layout;
use recipec_data::{Prepared, read_plan};
use recipec_plan::overrides::Setting;
use recipec_plan::wording::nearest;
use recipec_plan::{Code, Plan, Problem, Result};
use recipec_store::inputs::{Binding, LinkPolicy, not_found};
use recipec_store::{Cache, Environment, files, layout};
use recipec_train::inherited_inputs;
use recipec_train::open_pickle;

use super::recipe_name::find_recipe;
use crate::arguments::Choices;
use crate::builtins;
use crate::console::Console;
use crate::sandboxing::Sandboxing;
use crate::settings_file::{SettingsFile, is_settings_file};

/// The plan of the run in `folder`, which the same command resumes.
pub(super) fn resumed(folder: &Path) -> Option<Plan> {
    layout::is_run(folder).then(|| read_plan(&folder.join(layout::PLAN)).ok())?
}

/// The recipe, and all that is given to it by flags and by any settings file.
pub(super) fn expanded(
    target: &Path,
    Choices { inputs, settings, .. }: &Choices,
    console: &Console,
) -> Result<(PathBuf, Vec<Binding>, Vec<Setting>)> {
    if !is_settings_file(target) {
        return Ok((target.to_owned(), inputs.clone(), settings.clone()));
    }
    let all = SettingsFile::read(target)?.overridden(inputs, settings)?;
    let flagged = inputs.iter().map(|it| format!("inputs.{}", it.name));
    let flagged = flagged.chain(settings.iter().map(|it| it.key.clone())).collect();
    console.origins().file = Some((all.file, flagged));
    Ok((all.recipe, all.inputs, all.settings))
}

pub(super) fn compile(
    recipe: &Path,
    choices: &Choices,
    sandboxing: &Sandboxing,
    folder: &Path,
    resumed: Option<&Plan>,
    console: &Console,
) -> Result<Prepared> {
    let (recipe, inputs, settings) = expanded(recipe, choices, console)?;
    let recipe = find_recipe(&recipe, sandboxing, console)?;
    let plugins = sandboxing.plugins()?;
    console.origins().settings.clone_from(&settings);
    // A run resumes only on the content that it pins, wherever that lies.
    let links = match resumed {
        Some(_) => LinkPolicy::anywhere(),
        None => LinkPolicy::allowing(&choices.links.allow_read)?,
    };
    let arguments = Arguments {
        inputs: &inputs,
        settings: &settings,
        folder,
        built_in: &builtins::recipes(),
        limits: sandboxing.limits(),
        links: &links,
        resumed,
    };
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    console
        .reporting(|problems| {
            recipec_compiler::compile(
                &recipe,
                plugins,
                &arguments,
                environment,
                open_pickle,
                problems,
            )
        })
        .and_then(|prepared| sandboxing.require_all_used(&prepared.plan.recipe).map(|()| prepared))
        .and_then(|prepared| with_earlier_runs_verified(prepared, environment))
}

/// The file of a plan that is named by itself, or by its run or checkpoint.
pub(super) fn plan_file(plan: &Path, console: &Console) -> Result<PathBuf> {
    let path = if plan.is_dir() { plan.join(layout::PLAN) } else { plan.to_owned() };
    if !plan.exists() {
        let recipes = builtins::recipes();
        let near = nearest(&plan.to_string_lossy(), recipes.iter().map(|recipe| &*recipe.name));
        let advice = near.map_or("make a plan with `recipec build`".to_owned(), |near| {
            format!("did you mean `recipec run {near}`, or `recipec build {near}`?")
        });
        return Err(not_found(plan, &advice).into());
    }
    let is_data =
        matches!(Layout::of_name(&files::name_of(plan)), Some(Layout::Plain | Layout::Table));
    if !path.exists() || (is_data && !layout::starts_as_plan(plan)) {
        let problem = Problem::error(Code::UnsupportedInput, "this is neither a plan nor a run");
        let hint = "give data and models to a recipe, as in `recipec run gpt --input data=PATH --input model=PATH`";
        return Err(problem.at(plan.display()).hint(hint).into());
    }
    console.origins().point_into(&path);
    Ok(path)
}

pub(super) fn verify(plan: &Path, choices: &Choices, console: &Console) -> Result<Prepared> {
    let path = plan_file(plan, console)?;
    console.origins().settings.clone_from(&choices.settings);
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    console
        .reporting(|problems| {
            recipec_compiler::verify(
                &path,
                &choices.inputs,
                &choices.settings,
                environment,
                open_pickle,
                problems,
            )
        })
        .and_then(|prepared| with_earlier_runs_verified(prepared, environment))
}

fn with_earlier_runs_verified(prepared: Prepared, environment: Environment) -> Result<Prepared> {
    prepared
        .plan
        .models()
        .try_for_each(|model| inherited_inputs(model, &prepared.inputs, environment).map(drop))?;
    Ok(prepared)
}
