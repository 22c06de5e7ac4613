//! `export`.

use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Result};
use serde_json::json;

use super::trained::load;
use crate::arguments::Export;
use crate::console::Console;

pub fn export(arguments: &Export, console: &Console) -> Result<()> {
    let trained = load(&arguments.checkpoint, &arguments.checkpoint.inputs, None, console)?;
    if arguments.adapter {
        trained.export_adapter(&arguments.out)
    } else {
        trained.export(&arguments.out)
    }?;
    let copies = trained.plan.model.export.iter().flat_map(|export| export.copies.keys());
    let code: Vec<_> = copies.filter(|name| !arguments.adapter && name.ends_with(".py")).collect();
    if !code.is_empty() {
        let note = Problem::note(
            Code::ExportedCode,
            format!("the export holds the plan's Python code, unchecked: {}", listed(code)),
        );
        console.problem(&note.hint("read it before you load the model with `trust_remote_code`"));
    }
    let out = arguments.out.display().to_string();
    console.result(&format!("wrote {out}"), &json!({ "export": out }))
}
