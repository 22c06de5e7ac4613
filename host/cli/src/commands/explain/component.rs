//! What a recipe asks for, before anything is granted to it.

use recipec_compiler::{Component, read_manifest, required_parameters};
use recipec_plan::exchange::Manifest;
use recipec_plan::wording::brief;
use recipec_plan::{Result, json};
use recipec_sandbox::{Limits, Role};
use recipec_store::{Cache, digest};
use serde_json::json;

use crate::builtins;
use crate::console::Console;

pub fn explain_component(component: &Component, limits: Limits, console: &Console) -> Result<()> {
    let cache = Cache::from_environment()?;
    let (role, manifest) = console.reporting(|problems| {
        read_manifest((component, &builtins::recipes()), &cache, limits, problems)
    })?;
    let digest = digest::of_bytes(&component.bytes);
    let mut lines = vec![one_line(&format!("{}: {}", manifest.name, manifest.summary))];
    match role {
        Role::Recipe => lines.extend(requests(&manifest).iter().map(|line| one_line(line))),
        Role::Plugin => lines.push("  a plugin: use it with `--plugin NAME=FILE`".to_owned()),
    }
    lines.push(format!("  digest: {digest}"));
    let mut value = json!(manifest);
    value["role"] = format!("{role:?}").to_lowercase().into();
    value["digest"] = digest.into();
    console.report_result(&lines.join("\n"), &value)
}

/// So that a summary cannot pose as another line.
fn one_line(text: &str) -> String {
    text.replace('\n', " ")
}

fn requests(manifest: &Manifest) -> Vec<String> {
    let mut lines = vec!["  --input".to_owned()];
    lines.extend(
        manifest.inputs.iter().map(|input| format!("    {:<18} {}", input.name, input.summary)),
    );
    lines.push("  --set".to_owned());
    for (name, schema) in manifest.parameters["properties"].as_object().into_iter().flatten() {
        let about = schema["description"].as_str().unwrap_or_default();
        let choices = Some(json::choices(schema).join(", ")).filter(|choices| !choices.is_empty());
        let default = schema.get("default").filter(|default| !default.is_null());
        let is_required = required_parameters(manifest).any(|key| key == name);
        let remarks = choices
            .into_iter()
            .chain(is_required.then(|| "required".to_owned()))
            .chain(default.map(|default| format!("default: {}", brief(default))));
        let remarks = String::from_iter(remarks.map(|remark| format!(" [{remark}]")));
        lines.push(format!("    {name:<18} {}", (about.to_owned() + &remarks).trim_start()));
    }
    let list =
        |items: Vec<String>| if items.is_empty() { "none".to_owned() } else { items.join(", ") };
    let repositories = manifest.inputs.iter().filter_map(|input| {
        Some(format!("{} (unless `{}` is bound)", input.default.as_ref()?, input.name))
    });
    lines.push(format!("  downloads: {}", list(repositories.collect())));
    let built_in = builtins::plugins();
    let plugin = |name: &String| match built_in.iter().any(|plugin| plugin.name == *name) {
        true => name.clone(),
        false => format!("{name} (add it with `--plugin`)"),
    };
    lines.extend(manifest.extends.iter().map(|base| format!("  extends: {base}")));
    lines.push(format!("  plugins: {}", list(manifest.plugins.iter().map(plugin).collect())));
    lines
}
