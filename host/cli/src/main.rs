//! The `recipec` command.

mod allocator;
mod arguments;
mod builtins;
mod commands;
mod console;
mod diagnostics;
mod import;
mod sandboxing;
mod settings_file;
mod signals;
mod supervisor;
mod training_display;
mod yaml;

use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::Mutex;

use clap::Parser;
use recipec_data::confinement;
use recipec_plan::{Code, Problem, Result};
use recipec_store::hub;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::arguments::{Arguments, Command};
use crate::console::Console;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // Threads that watch other ranks report to it, and last as long as the process.
    let console: &'static Console = Box::leak(Box::new(Console::new(arguments.json)));
    let mut exhausted = recipec_train::out_of_memory("the system has no more memory to give");
    if !matches!(arguments.command, Command::Run(_)) {
        exhausted = exhausted.hint("free some memory, or use a larger machine");
    }
    allocator::explain_exhaustion(console.shown(&exhausted));
    signals::survive_file_size_limit();
    allow_many_open_files();
    hub::tell_of_waits(|note| console.problem(&note));
    confinement::enforce(|problem| {
        console.problem(&problem);
        signal_hook::low_level::exit(1)
    });
    reporting_panics(|| execute(arguments.command, console)).unwrap_or_else(|problems| {
        console.report_failure(&problems);
        ExitCode::FAILURE
    })
}

/// Each token file of a blend stays open, and there may be thousands.
fn allow_many_open_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn execute(command: Command, console: &'static Console) -> Result<ExitCode> {
    match command {
        Command::Run(arguments) => return commands::run(&arguments, console),
        Command::Build(arguments) => commands::build(&arguments, console),
        Command::Check(arguments) => commands::check(&arguments, console),
        Command::Explain(arguments) => commands::explain(&arguments, console),
        Command::Import(arguments) => commands::import(&arguments, console),
        Command::Diff(arguments) => commands::diff(&arguments, console),
        Command::New(arguments) => commands::new(&arguments, console),
        Command::Fetch(arguments) => commands::fetch(&arguments, console),
        Command::Eval(arguments) => commands::eval(&arguments, console),
        Command::Export(arguments) => commands::export(&arguments, console),
        Command::Generate(arguments) => commands::generate(&arguments, console),
        Command::Report(arguments) => commands::report(&arguments, console),
        Command::Recipes(arguments) => commands::recipes(&arguments, console),
        Command::Pack(arguments) => commands::pack(&arguments, console),
        Command::Doctor(arguments) => commands::doctor(&arguments, console),
        Command::Cache { action } => commands::cache(action, console),
        Command::Completions { shell } => console.write(&arguments::completions(shell)),
        Command::Schema => console.write(&recipec_plan::json::pretty(recipec_plan::json_schema())),
    }
    .map(|()| ExitCode::SUCCESS)
}

/// Turns a panic into a diagnostic. One that is caught on the way prints nothing.
fn reporting_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static LAST_PANIC: Mutex<String> = Mutex::new(String::new());
    panic::set_hook(Box::new(|info| {
        if let Ok(mut last) = LAST_PANIC.lock() {
            *last = info.to_string();
        }
    }));
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let message = LAST_PANIC.lock().map(|last| last.clone()).unwrap_or_default();
        let hint = "this is a bug in recipec: please report it, with the command";
        Err(Problem::error(Code::Internal, message).hint(hint).into())
    })
}
