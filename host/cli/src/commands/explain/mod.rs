//! `explain`.

mod component;
mod cost;
mod data;
mod duration;
mod model;
mod page;

use recipec_data::Prepared;
use recipec_data::export::carried_code;
use recipec_plan::estimate::{Disk, Graphs, Job};
use recipec_plan::wording::nearest;
use recipec_plan::{Code, Plan, Problem, Result};
use recipec_store::files::IoContext;
use recipec_store::layout;
use serde_json::json;

pub(super) use self::component::explain_component;
use self::page::Page;
use super::preparing::{compile, verify};
use super::recipe_name::{find_recipe, is_recipe};
use crate::arguments::{Choices, Explain};
use crate::builtins;
use crate::console::Console;
use crate::settings_file::is_settings_file;

const EXPLANATIONS: &str = include_str!("../../explanations.md");

pub fn explain(arguments: &Explain, console: &Console) -> Result<()> {
    let Explain { subject, choices: choices @ Choices { inputs, settings, .. }, sandboxing, gpu } =
        arguments;
    let name = subject.display().to_string();
    let is_bare =
        inputs.is_empty() && settings.is_empty() && gpu.is_none() && !is_settings_file(subject);
    let is_model =
        name.starts_with("hf:") || (subject.is_dir() && !subject.join(layout::PLAN).exists());
    if is_recipe(subject) && is_bare {
        explain_component(&find_recipe(subject, sandboxing, console)?, sandboxing.limits(), console)
    } else if is_recipe(subject) {
        // No plan is kept, and so none of the data that a recipe may make for it.
        let folder = tempfile::tempdir().or_cannot("write", &std::env::temp_dir())?;
        let prepared = compile(subject, choices, sandboxing, folder.path(), None, console)?;
        explain_plan(&prepared, gpu.as_deref(), console)
    } else if let Some(code) = Code::named(&name).filter(|_| is_bare && !subject.is_file()) {
        explain_code(code, console)
    } else if is_model {
        model::explain_model(arguments, console)
    } else if subject.exists() {
        sandboxing.require_unused()?;
        explain_plan(&verify(subject, choices, console)?, gpu.as_deref(), console)
    } else {
        let recipes = builtins::recipes();
        let known = Code::ALL
            .iter()
            .map(|code| code.name())
            .chain(recipes.iter().map(|recipe| &*recipe.name));
        let hint = nearest(&name, known)
            .map_or("check the path, or the code in `error[…]`".into(), |near| {
                format!("did you mean `{near}`?")
            });
        let message = format!("`{name}` is no file, no built-in recipe and no code");
        Err(Problem::error(Code::MissingInput, message).hint(hint).into())
    }
}

fn explain_code(code: Code, console: &Console) -> Result<()> {
    let section =
        EXPLANATIONS.split_once(&format!("## {}\n", code.name())).map_or("", |(_, rest)| rest);
    let meaning = code.meaning();
    let text = section.split("\n## ").next().unwrap_or_default().trim();
    let value = json!({ "code": code.name(), "meaning": meaning, "explanation": text });
    console.result(&format!("{}: {meaning}\n\n{text}", code.name()), &value)
}

fn explain_plan(prepared: &Prepared, gpu: Option<&str>, console: &Console) -> Result<()> {
    let Prepared { plan, dataset, .. } = prepared;
    let mut page = Page::default();
    let graphs = Graphs::of(plan);
    cost::parameters(&mut page, &plan.model, &graphs);
    data::lengths(&mut page, prepared);
    let (steps, flops) = data::run(&mut page, prepared);
    duration::duration(&mut page, ("the run", flops), (&plan.train, &plan.parallel), gpu)?;
    let heaviest = dataset.heaviest(&plan.train);
    let jobs = [false, true].map(|on_gpu| Job::of_plan(plan, &graphs, on_gpu, &heaviest));
    cost::memory(&mut page, jobs, &plan.parallel)?;
    cost::disk(&mut page, Disk::of(&plan.model, &plan.optimizer), Some((prepared, steps)));
    exported_code(&mut page, plan);
    data::sample(&mut page, prepared)?;
    page.show(console)
}

fn exported_code(page: &mut Page, plan: &Plan) {
    let code = Vec::from_iter(carried_code(plan).iter().map(ToString::to_string));
    if !code.is_empty() {
        page.heading("Code for an export, which transformers runs under `trust_remote_code`");
        code.iter().for_each(|line| page.text(line));
    }
    page.field("exported_code", code);
}
