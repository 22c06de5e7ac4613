//! Reads a component's manifest, with no input open to it.

use std::sync::Arc;

use recipec_plan::exchange::Manifest;
use recipec_plan::{Code, FORMAT, Problem, Result};
use recipec_sandbox::{Guest, Limits};

use crate::grants::Grants;

pub(crate) fn read(guest: &Guest) -> Result<Manifest> {
    let text = guest.manifest(Arc::new(Grants::default()), Limits::default())?;
    let manifest: Manifest = serde_json::from_str(&text)
        .map_err(|error| guest.failure(format!("its manifest is not valid: {error}")))?;
    if manifest.format != FORMAT {
        let (name, format) = (guest.name(), manifest.format);
        let message = format!("`{name}` speaks format {format}, and this release format {FORMAT}");
        let hint =
            if format > FORMAT { "upgrade recipec" } else { "its manifest must state format 1" };
        return Err(Problem::error(Code::UnsupportedFormat, message).hint(hint).into());
    }
    Ok(manifest)
}
