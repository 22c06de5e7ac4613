//! `export`.

use recipec_plan::{Code, Problem, Result};
use recipec_store::{Cache, Environment, files, layout};
use recipec_train::Exporter;
use serde_json::json;

use super::trained::load;
use crate::arguments::Export;
use crate::console::Console;

pub fn export(Export { checkpoint, adapter, out }: &Export, console: &Console) -> Result<()> {
    files::require_vacant(out)?;
    let place = files::resolved(out)?;
    let folder = files::parent(&place);
    if folder.ends_with(layout::CHECKPOINTS) && layout::is_run(files::parent(folder)) {
        let problem = Problem::error(Code::OutputInUse, "this folder is for a run's checkpoints");
        return Err(problem.at(folder.display()).hint("choose another with `-o`").into());
    }
    let trained = load(checkpoint, &checkpoint.inputs, None, console)?;
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    let exporter = console
        .reporting(|problems| Exporter::new(&trained, &checkpoint.inputs, environment, problems))?;
    if *adapter { exporter.write_adapter(out) } else { exporter.write_model(out) }?;
    if let Some(base) = exporter.merged_base().filter(|_| !adapter) {
        console
            .problem(&Problem::note(Code::MergedBase, base).hint("`--adapter` writes the adapter"));
    }
    let out = out.display().to_string();
    console.result(&format!("wrote {out}"), &json!({ "export": out }))
}
