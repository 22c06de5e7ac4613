//! `build`, `check` and `fetch`.

use recipec_data::{Cache, Environment, files, layout};
use recipec_plan::{Code, Problem, Result};
use recipec_train::inherited_inputs;

use super::preparing::{compile, verify};
use super::require_replaceable;
use super::summary::summary;
use crate::arguments::{Build, Check};
use crate::console::Console;

pub fn build(arguments: &Build, console: &Console) -> Result<()> {
    let out = &arguments.out;
    let is_plan = |head: &[u8]| {
        ["\"format\"", "\"recipe\""].iter().all(|key| String::from_utf8_lossy(head).contains(key))
    };
    require_replaceable(out, "a plan", is_plan)?;
    let folder = files::parent(out);
    if out.ends_with(layout::PLAN) && (layout::is_run(folder) || layout::is_checkpoint(folder)) {
        let problem =
            Problem::error(Code::OutputInUse, "this plan belongs to a run, so it is not replaced");
        return Err(problem.at(out.display()).hint("choose another name with `-o`").into());
    }
    let prepared = compile(
        &arguments.recipe,
        &arguments.choices,
        &arguments.sandboxing,
        files::parent(out),
        console,
    )?;
    files::write_atomically(out, prepared.plan_text(files::parent(out))?.as_bytes())?;
    prepared.inputs.keep_checkpoints();
    let (text, mut value) = summary(&prepared);
    value["plan"] = out.display().to_string().into();
    console.result(&format!("wrote {}\n{text}", out.display()), &value)
}

pub fn check(arguments: &Check, console: &Console) -> Result<()> {
    let (text, value) = summary(&verify(&arguments.plan, &arguments.choices, console)?);
    console.result(&format!("{} is valid\n{text}", arguments.plan.display()), &value)
}

pub fn fetch(arguments: &Check, console: &Console) -> Result<()> {
    let prepared = verify(&arguments.plan, &arguments.choices, console)?;
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    let inherited = inherited_inputs(&prepared.plan.model, &prepared.inputs, environment)?;
    inherited.iter().chain([&prepared.inputs]).try_for_each(|inputs| inputs.fetch(environment))?;
    console.result(&format!("{} can run offline", arguments.plan.display()), &summary(&prepared).1)
}
