//! `report`.

use std::path::{Path, PathBuf};

use recipec_plan::{Code, Problem, Result};
use recipec_store::{files, layout};
use serde_json::json;

use super::outputs::Output;
use crate::arguments::Report;
use crate::console::Console;

pub fn report(arguments: &Report, console: &Console) -> Result<()> {
    let runs = arguments.runs.iter().map(|path| run_folder(path)).collect::<Result<Vec<_>>>()?;
    let out = match (&arguments.out, &runs[..]) {
        (Some(out), _) => out.clone(),
        (None, [run]) => run.join(layout::REPORT),
        (None, _) => layout::REPORT.into(),
    };
    Output::Report.require_free(&out)?;
    recipec_report::write_report(&out, &runs)?;
    let out = out.display().to_string();
    console.result(&format!("wrote {out}"), &json!({ "report": out }))
}

/// A checkpoint stands for the run that holds it.
fn run_folder(path: &Path) -> Result<PathBuf> {
    let is_checkpoint = layout::is_checkpoint(path);
    let run = if is_checkpoint { files::resolved(&path.join("../.."))? } else { path.to_owned() };
    let problem =
        Problem::error(Code::UnsupportedInput, "this is not a run folder").at(path.display());
    if layout::is_run(&run) {
        Ok(run)
    } else {
        Err(problem.hint("name the `--out` folder of `recipec run`").into())
    }
}
