//! `run`.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use recipec_data::{Cache, Environment, files, layout};
use recipec_plan::{Code, Problem, Result};
use recipec_train::{Ending, Outcome, RunOptions};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};

use super::plans::{builtin_named, compile, summary, verify};
use super::trained::describe_answers;
use super::{WASM_MAGIC, head_of};
use crate::arguments::Run;
use crate::console::Console;
use crate::training_display::TrainingDisplay;

/// `EX_TEMPFAIL`: the same command resumes.
const INTERRUPTED: u8 = 75;

pub fn run(arguments: &Run, console: &Console) -> Result<ExitCode> {
    let target = &arguments.target;
    let home = if target.is_dir() { target } else { files::parent(target) };
    let is_folders_plan = target.is_dir() || target.ends_with(layout::PLAN);
    let out = match &arguments.out {
        None if is_folders_plan && layout::is_run(home) => home.to_owned(),
        _ if target.is_dir() && layout::is_checkpoint(target) => {
            let problem =
                Problem::error(Code::UnsupportedInput, "this is a checkpoint, not a plan")
                    .at(target.display());
            return Err(problem
                .hint(
                    "resume with its run folder, or start from it with `--input model=CHECKPOINT`",
                )
                .into());
        }
        Some(out) => out.clone(),
        None => Path::new("runs").join(target.file_stem().unwrap_or("plan".as_ref())),
    };
    let is_recipe = (builtin_named(target).is_some() && !layout::is_run(target))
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
        environment: Environment { cache: &Cache::from_environment()?, progress: console },
        devices: arguments.devices.clone(),
        kernels: arguments.engine.kernels,
        stop_after: arguments.stop_after,
        watch_interruptions: watch_signals,
    };
    let outcome = recipec_train::run(&prepared, &options, &TrainingDisplay::new(console))?;
    let (answers, mut value) = describe_answers(&outcome.answers);
    json!(outcome)
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, field)| value[key] = field.clone());
    let is_interrupted = outcome.ending == Ending::Interrupted;
    console
        .exit_status_if_unread
        .store(if is_interrupted { INTERRUPTED } else { 0 }, Ordering::Relaxed);
    console.result(&(describe(&outcome) + &answers), &value)?;
    Ok(if is_interrupted { INTERRUPTED.into() } else { ExitCode::SUCCESS })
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
    let Outcome { ending, step, total_steps, checkpoint, metrics, .. } = outcome;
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
