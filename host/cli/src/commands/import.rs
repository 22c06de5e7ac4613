//! `import`.

use recipec_plan::{Code, Problem, Result};
use recipec_store::files;
use serde_json::json;

use super::outputs::in_use;
use crate::arguments::Import;
use crate::console::Console;
use crate::import::translate;
use crate::settings_file::is_settings_file;

pub fn import(arguments: &Import, console: &Console) -> Result<()> {
    let out = &arguments.out;
    if !is_settings_file(out) {
        let problem = Problem::error(Code::InvalidValue, "a settings file is known by its ending");
        return Err(problem.at(out.display()).hint("end its name in .yaml").into());
    }
    if out.symlink_metadata().is_ok() {
        return in_use(out, "this exists");
    }
    let contents = translate(arguments)?;
    let notes = contents.comments.clone();
    files::write_atomically(out, contents.text().as_bytes())?;
    let text = notes
        .iter()
        .fold(format!("wrote {}", out.display()), |text, note| format!("{text}\n  {note}"));
    console.report_result(&text, &json!({ "settings": out.display().to_string(), "notes": notes }))
}
