//! `export`.

use recipec_plan::{Code, Problem, Result};
use recipec_store::{Cache, Environment, files, layout};
use recipec_train::{Exporter, Storage};
use serde_json::json;

use super::trained::open_checkpoint;
use crate::arguments::Export;
use crate::console::Console;

pub fn export(arguments: &Export, console: &Console) -> Result<()> {
    let Export { checkpoint, adapter, out, .. } = arguments;
    files::require_vacant(out)?;
    let place = files::resolved(out)?;
    let folder = files::parent(&place);
    if folder.ends_with(layout::CHECKPOINTS) && layout::is_run(files::parent(folder)) {
        let problem = Problem::error(Code::OutputInUse, "this folder is for a run's checkpoints");
        return Err(problem.at(folder.display()).hint("choose another with `-o`").into());
    }
    let stored = open_checkpoint(checkpoint, &checkpoint.inputs, console)?;
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    let exporter = console
        .reporting(|problems| Exporter::new(&stored, &checkpoint.inputs, environment, problems))?;
    let storage = Storage { dtype: arguments.dtype, shard_bytes: arguments.shard_size };
    if *adapter {
        exporter.write_adapter(out, storage)
    } else {
        exporter.write_model(out, storage)
    }?;
    if let Some(base) = exporter.merged_base().filter(|_| !adapter) {
        console
            .problem(&Problem::note(Code::MergedBase, base).hint("`--adapter` writes the adapter"));
    }
    let out = out.display().to_string();
    console.result(&format!("wrote {out}"), &json!({ "export": out }))
}
