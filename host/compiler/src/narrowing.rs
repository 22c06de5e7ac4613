//! A guest that was built with 0.1.0 drops the fields that it does not know, and would so turn one
//! model into another. It is given only what that release could say.

use recipec_plan::exchange::{Handles, Manifest};
use recipec_plan::{Code, Problem, Problems, Result, json};
use serde_json::{Value, json};

/// The names and choices in a `model` of 0.1.0. It never changes.
const FIRST_SCHEMA: &str = include_str!("first_model_schema.json");

/// For what a recipe is about to be given.
pub(crate) fn check_handles(recipe: &Manifest, handles: &Handles) -> Result<()> {
    let parts = handles.model.clone().unwrap_or_default();
    let model = json!({
        "vision": parts.vision,
        "connector": parts.connector,
        "encoder": parts.encoder,
        "decoder": parts.decoder,
        "pretrained": Vec::from_iter(parts.pretrained),
        "export": parts.export.as_ref().or(handles.export.as_ref()),
    });
    check_model(recipe, model)
}

pub(crate) fn check_model(guest: &Manifest, mut model: Value) -> Result<()> {
    let Some(parts) = model.as_object_mut().filter(|_| !guest.keeps_unknown_fields) else {
        return Ok(());
    };
    parts.retain(|_, part| !part.is_null());
    let schema = serde_json::from_str(FIRST_SCHEMA).expect("it is JSON");
    let mut beyond = Problems::default();
    json::check(&mut model, &schema, "model", &mut beyond);
    let Some(field) = beyond.into_iter().find_map(|problem| problem.at) else { return Ok(()) };
    let message = format!(
        "`{}` was built with the SDK of 0.1.0, which cannot hold this model's `{field}`",
        guest.name
    );
    let hint = "rebuild it with the `sdk` folder of a project that this release's `recipec new` makes, or use a built-in one";
    Err(Problem::error(Code::UnsupportedFormat, message).hint(hint).into())
}
