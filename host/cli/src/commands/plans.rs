//! `build`, `check` and `fetch`.

use recipec_plan::Result;
use recipec_store::{Cache, Environment, files};
use recipec_train::inherited_inputs;

use super::outputs::{Output, in_use};
use super::preparing::{compile, verify};
use super::summary::summary;
use crate::arguments::{Build, Check};
use crate::console::Console;

pub fn build(arguments: &Build, console: &Console) -> Result<()> {
    let out = &arguments.out;
    Output::Plan.require_free(out)?;
    let prepared = compile(
        &arguments.recipe,
        &arguments.choices,
        &arguments.sandboxing,
        files::parent(out),
        None,
        console,
    )?;
    if prepared.inputs.files().any(|file| files::is_same_file(&file, out)) {
        return in_use(out, "this is one of the plan's inputs");
    }
    Output::Plan.write(out, prepared.plan_text(files::parent(out))?.as_bytes())?;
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
