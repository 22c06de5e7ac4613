//! Reads a component's manifest, with no input open to it.

use std::sync::Arc;

use recipec_plan::exchange::Manifest;
use recipec_plan::{Code, FORMAT, Problem, Problems, Result, json};
use recipec_sandbox::{Guest, Limits};

use crate::grants::Grants;

pub(crate) fn read(guest: &Guest, limits: Limits) -> Result<Manifest> {
    let text = guest.manifest(Arc::new(Grants::default()), limits)?;
    let mut problems = Problems::default();
    let value = json::parse(&text, guest.name(), &mut problems);
    let manifest: Manifest = serde_json::from_value(problems.require(value)?)
        .map_err(|error| guest.failure(format!("its manifest is not valid: {error}")))?;
    if manifest.format != FORMAT {
        let (name, format) = (guest.name(), manifest.format);
        let message = format!("`{name}` speaks format {format}, and this release format {FORMAT}");
        let hint =
            if format > FORMAT { "upgrade recipec" } else { "its manifest must state format 1" };
        return Err(Problem::error(Code::UnsupportedFormat, message).hint(hint).into());
    }
    let mut defaults = manifest.inputs.iter().filter_map(|input| input.default.as_ref());
    if let Some(path) = defaults.find(|source| !source.starts_with("hf:")) {
        let message = format!("`{}` asks for `{path}` as an input's default", guest.name());
        let hint = "a default can only be hf:ORG/REPO; you alone bind local files";
        return Err(Problem::error(Code::AccessDenied, message).hint(hint).into());
    }
    Ok(manifest)
}

/// The parameters without which a recipe is not run.
pub fn required_parameters(manifest: &Manifest) -> impl Iterator<Item = &str> {
    manifest.parameters["required"].as_array().into_iter().flatten().filter_map(|key| key.as_str())
}
