//! `export`.

use recipec_data::{Cache, Environment, files};
use recipec_plan::Result;
use recipec_train::Exporter;
use serde_json::json;

use super::trained::load;
use crate::arguments::Export;
use crate::console::Console;

pub fn export(Export { checkpoint, adapter, out }: &Export, console: &Console) -> Result<()> {
    files::require_vacant(out)?;
    let trained = load(checkpoint, &checkpoint.inputs, None, console)?;
    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    let exporter = console
        .reporting(|problems| Exporter::new(&trained, &checkpoint.inputs, environment, problems))?;
    if *adapter { exporter.write_adapter(out) } else { exporter.write_model(out) }?;
    let out = out.display().to_string();
    console.result(&format!("wrote {out}"), &json!({ "export": out }))
}
