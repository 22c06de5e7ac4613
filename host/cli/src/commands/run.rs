//! `run`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use recipec_data::Prepared;
use recipec_plan::{Code, Problem, Result};
use recipec_store::{Cache, Environment, files, layout};
use recipec_train::{Ending, Outcome, Place, ProfileRow, RunOptions, check_fit};
use serde_json::json;

use super::answers::describe_answers;
use super::preparing::{compile, expanded, resumed, verify};
use super::recipe_name::is_recipe;
use super::summary::summary;
use crate::arguments::Run;
use crate::console::Console;
use crate::settings_file::keep_in_run;
use crate::signals::{self, INTERRUPTED};
use crate::supervisor;
use crate::training_display::{TrainingDisplay, shown_loss, shown_rewards};

pub fn run(arguments: &Run, console: &'static Console) -> Result<ExitCode> {
    signals::stop_at_once();
    let place = Place::from_environment()?;
    let hardware = arguments.engine.hardware();
    if place.is_supervised() {
        supervisor::follow_supervisor();
    }
    console.set_quiet(place.rank > 0 || place.is_supervised());
    let out = run_folder(arguments)?;
    let prepared = prepare(arguments, &out, console)?;
    if layout::is_run(&arguments.target) && !layout::is_run(&out) {
        let note = Problem::note(
            Code::DifferentRun,
            "that run's plan starts again from step 1, in this folder",
        );
        console.problem(&note.at(out.display()).hint("to resume the run, leave `--out` out"));
    }
    console.set_quiet(place.rank > 0);

    let environment = Environment { cache: &Cache::from_environment()?, progress: console };
    if place.ranks == 1 {
        let ranks = hardware.devices.ranks_to_start()?;
        if ranks > 1 {
            check_fit(&prepared, &hardware.devices, &Place::first_of(ranks))?;
            prepared.inputs.fetch(environment)?;
            drop(prepared);
            return supervisor::supervise(ranks);
        }
    }
    let options = RunOptions {
        out: &out,
        environment,
        hardware,
        report: Arc::new(|problems| {
            console.hide_bar();
            console.report(problems);
        }),
        stop_after: arguments.stop_after,
        is_profiled: arguments.profile,
        watch_interruptions: if place.ranks == 1 {
            signals::watch_alone
        } else {
            signals::watch_as_rank
        },
        place,
    };
    let (recipe, _, flags) = expanded(&arguments.target, &arguments.choices, console)?;
    let keep_settings = || {
        let component = Some(&*recipe).filter(|_| is_recipe(&arguments.target));
        let plan = (&prepared.plan, &prepared.inputs);
        if options.place.rank == 0 { keep_in_run(&out, plan, component, &flags) } else { Ok(()) }
    };
    crate::allocator::keep_tensors_in_heap();
    let outcome =
        recipec_train::run(&prepared, &options, &TrainingDisplay::new(console, &keep_settings))?;
    let status = if outcome.ending == Ending::Interrupted { INTERRUPTED } else { 0 };
    if options.place.rank == 0 {
        console.exit_status_if_unread.store(status, Ordering::Relaxed);
        announce(&outcome, prepared.plan.data.reader.pairs().is_some(), console)?;
    }
    Ok(status.into())
}

fn run_folder(arguments: &Run) -> Result<PathBuf> {
    let target = &arguments.target;
    let home = if target.is_dir() { target } else { files::parent(target) };
    let is_folders_plan = target.is_dir() || target.ends_with(layout::PLAN);
    Ok(match &arguments.out {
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
    })
}

fn prepare(arguments: &Run, out: &Path, console: &Console) -> Result<Prepared> {
    let target = &arguments.target;
    let prepared = match is_recipe(target) {
        true => compile(
            target,
            &arguments.choices,
            &arguments.sandboxing,
            out,
            resumed(out).as_ref(),
            console,
        )?,
        false => arguments
            .sandboxing
            .require_unused()
            .and_then(|()| verify(target, &arguments.choices, console))?,
    };
    let (text, mut value) = summary(&prepared);
    value["event"] = "plan".into();
    console.status(&text, &value);
    Ok(prepared)
}

fn announce(outcome: &Outcome, translates: bool, console: &Console) -> Result<()> {
    let (answers, mut value) = describe_answers(&outcome.answers, translates);
    json!(outcome)
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, field)| value[key] = field.clone());
    console.result(&(describe(outcome) + &answers + &describe_profile(&outcome.profile)), &value)
}

fn describe_profile(rows: &[ProfileRow]) -> String {
    let total: f64 = rows.iter().map(|row| row.seconds).sum();
    let heading =
        format!("\n\n{:<20} {:>9} {:>10} {:>7}", "time in steps", "calls", "seconds", "share");
    let line = |ProfileRow { name, calls, seconds }: &ProfileRow| {
        format!("\n{name:<20} {calls:>9} {seconds:>10.3} {:>6.1}%", 100.0 * seconds / total)
    };
    rows.first().map(|_| heading).into_iter().chain(rows.iter().map(line)).collect()
}

fn describe(outcome: &Outcome) -> String {
    let Outcome { ending, step, total_steps, resumed_at, checkpoint, metrics, .. } = outcome;
    let verb = match ending {
        Ending::Finished => "finished",
        Ending::StoppedEarly => "stopped early",
        Ending::Stopped => "stopped",
        Ending::Interrupted => "interrupted",
    };
    let already = if resumed_at == step { "already " } else { "" };
    let mut losses = String::new();
    if let Some(metrics) = metrics {
        losses += &format!(", loss {}", shown_loss(metrics.loss));
        let shown = |name: &str, part: &str, loss: Option<f64>, before: Option<f64>| {
            let before = before.map(|loss| format!(" ({} before)", shown_loss(loss)));
            let rest = before.unwrap_or_default() + &shown_rewards(&metrics.named, part);
            loss.map(|loss| format!(", {name} loss {}{rest}", shown_loss(loss)))
        };
        losses.extend(shown("validation", "val_", metrics.val_loss, outcome.initial_val_loss));
        losses.extend(shown("test", "test_", metrics.test_loss, None));
    }
    format!("{already}{verb} at step {step} of {total_steps}{losses}\ncheckpoint: {checkpoint}")
}
