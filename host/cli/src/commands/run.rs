//! `run`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use recipec_plan::{Code, Problem, Result};
use recipec_train::{Ending, Outcome, RunOptions};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};

use super::plans::{builtin_named, compile, summary, verify};
use super::{WASM_MAGIC, head_of};
use crate::arguments::Run;
use crate::console::Console;
use crate::training_display::TrainingDisplay;

/// `EX_TEMPFAIL`: the same command resumes.
const INTERRUPTED: u8 = 75;

pub fn run(arguments: &Run, console: &Console) -> Result<ExitCode> {
    let target = &arguments.target;
    let is_run_folder = |folder: &Path| folder.join("checkpoints").is_dir();
    let out = arguments.out.clone().unwrap_or_else(|| {
        let home = if target.is_dir() { target } else { recipec_data::files::parent(target) };
        match is_run_folder(home) && (target.is_dir() || target.ends_with("plan.json")) {
            true => home.to_owned(),
            false => PathBuf::from("runs").join(target.file_stem().unwrap_or("plan".as_ref())),
        }
    });
    let is_recipe = (builtin_named(target).is_some() && !is_run_folder(target))
        || target.extension().is_some_and(|ending| ending == "wasm")
        || head_of(target).starts_with(WASM_MAGIC);
    let prepared = match is_recipe {
        true => compile(target, &arguments.choices, &out, console)?,
        false => verify(target, &arguments.choices, console)?,
    };
    let (text, mut value) = summary(&prepared);
    value["event"] = "plan".into();
    console.status(&text, &value);

    let options = RunOptions {
        out: &out,
        devices: arguments.devices.clone(),
        kernels: arguments.engine.kernels,
        stop_after: arguments.stop_after,
        interrupted: &*watch_signals()?,
    };
    let outcome = recipec_train::run(&prepared, &options, &TrainingDisplay::new(console))?;
    console.result(&describe(&outcome), &json!(outcome))?;
    Ok(if outcome.ending == Ending::Interrupted { INTERRUPTED.into() } else { ExitCode::SUCCESS })
}

/// The first signal asks for a checkpoint. A second Ctrl-C does not wait for it.
fn watch_signals() -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    let register = || {
        signal_hook::flag::register_conditional_shutdown(SIGINT, INTERRUPTED.into(), flag.clone())?;
        [SIGINT, SIGTERM, SIGUSR1]
            .into_iter()
            .try_for_each(|signal| signal_hook::flag::register(signal, flag.clone()).map(drop))
    };
    register()
        .map_err(|error| Problem::error(Code::Io, format!("cannot watch for signals: {error}")))?;
    Ok(flag)
}

fn describe(outcome: &Outcome) -> String {
    let Outcome { ending, step, total_steps, checkpoint, metrics } = outcome;
    let verb = match ending {
        Ending::Finished => "finished",
        Ending::Stopped => "stopped",
        Ending::Interrupted => "interrupted",
    };
    let already = if metrics.is_none() { "already " } else { "" };
    let losses = metrics.iter().flat_map(|metrics| {
        [
            ("loss", Some(metrics.loss)),
            ("validation loss", metrics.val_loss),
            ("test loss", metrics.test_loss),
        ]
    });
    let losses: String =
        losses.filter_map(|(name, loss)| Some(format!(", {name} {:.4}", loss?))).collect();
    format!("{already}{verb} at step {step} of {total_steps}{losses}\ncheckpoint: {checkpoint}")
}
