//! `recipes` and `pack`.

use std::path::Path;

use recipec_plan::Result;
use recipec_sandbox::Limits;
use recipec_store::files;
use serde_json::json;

use super::explain::explain_component;
use super::outputs::Output;
use crate::arguments::{Pack, Recipes};
use crate::builtins;
use crate::console::Console;

const MAX_MODULE_BYTES: u64 = 1 << 30;

pub fn recipes(arguments: &Recipes, console: &Console) -> Result<()> {
    for recipe in builtins::recipes() {
        if let Some(folder) = &arguments.save {
            write_component(&folder.join(format!("{}.wasm", recipe.name)), &recipe.bytes, console)?;
            continue;
        }
        explain_component(&recipe, Limits::USUAL, console)?;
    }
    Ok(())
}

pub fn pack(arguments: &Pack, console: &Console) -> Result<()> {
    let module = files::read_limited(&arguments.module, MAX_MODULE_BYTES)?;
    let component = recipec_sandbox::pack(&arguments.module.display().to_string(), &module)?;
    write_component(&arguments.out, &component, console)
}

fn write_component(path: &Path, bytes: &[u8], console: &Console) -> Result<()> {
    Output::Component.write(path, bytes)?;
    let path = path.display().to_string();
    console.result(&format!("wrote {path}"), &json!({ "component": path }))
}
