//! `recipes` and `pack`.

use std::path::Path;

use recipec_data::{Cache, files};
use recipec_plan::Result;
use recipec_plan::exchange::Manifest;
use recipec_sandbox::MAX_COMPONENT_BYTES;
use serde_json::json;

use super::{WASM_MAGIC, require_replaceable};
use crate::arguments::{Pack, Recipes};
use crate::builtins;
use crate::console::Console;

pub fn recipes(arguments: &Recipes, console: &Console) -> Result<()> {
    for recipe in builtins::recipes() {
        if let Some(folder) = &arguments.save {
            write_component(&folder.join(format!("{}.wasm", recipe.name)), &recipe.bytes, console)?;
            continue;
        }
        let cache = Cache::from_environment()?;
        let manifest = console
            .reporting(|problems| recipec_compiler::read_manifest(&recipe, &cache, problems))?;
        console.result(&describe(&manifest), &json!(manifest))?;
    }
    Ok(())
}

pub fn pack(arguments: &Pack, console: &Console) -> Result<()> {
    let module = files::read_limited(&arguments.module, MAX_COMPONENT_BYTES)?;
    let component = recipec_sandbox::pack(&arguments.module.display().to_string(), &module)?;
    write_component(&arguments.out, &component, console)
}

fn write_component(path: &Path, bytes: &[u8], console: &Console) -> Result<()> {
    require_replaceable(path, "WebAssembly", |head| head.starts_with(WASM_MAGIC))?;
    files::write_atomically(path, bytes)?;
    let path = path.display().to_string();
    console.result(&format!("wrote {path}"), &json!({ "component": path }))
}

fn describe(manifest: &Manifest) -> String {
    let mut lines =
        vec![format!("{}: {}", manifest.name, manifest.summary), "  --input".to_owned()];
    lines.extend(
        manifest.inputs.iter().map(|input| format!("    {:<18} {}", input.name, input.summary)),
    );
    lines.push("  --set".to_owned());
    for (name, schema) in manifest.parameters["properties"].as_object().into_iter().flatten() {
        let about = schema["description"].as_str().unwrap_or_default().replace('\n', " ");
        let choices = match recipec_plan::json::choices(schema).join(", ") {
            choices if choices.is_empty() => choices,
            choices => format!(" [{choices}]"),
        };
        lines.push(format!("    {name:<18} {about}{choices}"));
    }
    lines.join("\n")
}
