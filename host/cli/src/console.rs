//! Results go to stdout. Progress and diagnostics go to stderr.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};
use recipec_plan::wording::printable;
use recipec_plan::{Code, Problem, Problems, Result, Severity};
use recipec_store::files::IoContext;
use recipec_store::{Amount, Progress};
use serde_json::{Value, json};

use crate::diagnostics::{self, Origins};

/// Smaller tasks end before anyone could read about them.
const ANNOUNCE_FROM_BYTES: u64 = 16 << 20;
const ANNOUNCE_FROM_RECORDS: u64 = 5000;
/// Pictures make even these slow, and a bar leaves nothing behind.
const BAR_FROM_RECORDS: u64 = 100;

pub struct Console {
    pub json: bool,
    /// How the process ends if the reader of its output has gone.
    pub exit_status_if_unread: AtomicU8,
    /// Set while another process says the same things. Errors are still shown.
    is_quiet: AtomicBool,
    bar: Mutex<Option<ProgressBar>>,
    origins: Mutex<Origins>,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            exit_status_if_unread: AtomicU8::new(0),
            is_quiet: false.into(),
            bar: Mutex::default(),
            origins: Mutex::default(),
        }
    }

    pub fn set_quiet(&self, is_quiet: bool) {
        self.is_quiet.store(is_quiet, Ordering::Relaxed);
    }

    fn is_quiet(&self) -> bool {
        self.is_quiet.load(Ordering::Relaxed)
    }

    fn line(&self, text: &str, value: &Value) -> String {
        if self.json { value.to_string() } else { printable(text) }
    }

    /// Writes to stdout. On a terminal, control characters are shown, not obeyed.
    pub fn write(&self, text: &str) -> Result<()> {
        let mut stdout = io::stdout().lock();
        let text = if stdout.is_terminal() { &printable(text) } else { text };
        match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            // The reader, such as `head`, has all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                std::process::exit(self.exit_status_if_unread.load(Ordering::Relaxed).into())
            }
            written => written.or_cannot("write", Path::new("standard output")),
        }
    }

    pub fn result(&self, text: &str, value: &Value) -> Result<()> {
        self.write(&if self.json { format!("{value}\n") } else { format!("{text}\n") })
    }

    /// A result that quotes a plan, a component or data. It is for reading, wherever it goes.
    pub fn report_result(&self, text: &str, value: &Value) -> Result<()> {
        self.result(&printable(text), value)
    }

    /// A line on stderr, above the bar if there is one.
    pub fn status(&self, text: &str, value: &Value) {
        if !self.is_quiet() {
            self.print(self.line(text, value));
        }
    }

    fn print(&self, line: String) {
        // One write keeps the lines of several ranks apart. Training goes on if its log has gone.
        let print = || _ = io::stderr().write_all((line + "\n").as_bytes());
        match &*self.bar() {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    pub fn problem(&self, problem: &Problem) {
        if problem.severity == Severity::Error || !self.is_quiet() {
            self.print(self.shown(problem));
        }
    }

    pub fn shown(&self, problem: &Problem) -> String {
        if self.json {
            return json!(problem).to_string();
        }
        let is_coloured = io::stderr().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty());
        diagnostics::render(problem, &self.origins(), is_coloured)
    }

    /// What diagnostics can point into.
    pub fn origins(&self) -> MutexGuard<'_, Origins> {
        self.origins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn report_failure(&self, problems: &Problems) {
        self.report(problems);
        let mut errors = problems.iter().filter(|problem| problem.severity == Severity::Error);
        let explained =
            errors.find(|error| Code::named(&error.code).is_some()).filter(|_| !self.json);
        explained
            .inspect(|error| self.print(format!("for more, run `recipec explain {}`", error.code)));
    }

    pub fn report(&self, problems: &Problems) {
        problems.iter().for_each(|problem| self.problem(problem));
    }

    /// Runs `work` and prints the warnings that it collects.
    pub fn reporting<T>(&self, work: impl FnOnce(&mut Problems) -> Result<T>) -> Result<T> {
        let mut problems = Problems::default();
        let result = work(&mut problems);
        self.report(&problems);
        result
    }

    pub fn bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Shows a bar, if stderr is a terminal that a person reads.
    pub fn show_bar(&self, length: u64, position: u64, template: &str) {
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(length)
            .with_style(style.progress_chars("=> "))
            .with_position(position);
        *self.bar() = Some(bar).filter(|bar| !self.json && !self.is_quiet() && !bar.is_hidden());
    }

    pub fn hide_bar(&self) {
        if let Some(bar) = self.bar().take() {
            bar.finish_and_clear();
        }
    }
}

impl Progress for Console {
    fn begin(&self, task: &str, total: Amount) {
        match total {
            Amount::Bytes(bytes @ ANNOUNCE_FROM_BYTES..) => {
                self.show_bar(bytes, 0, "{msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left")
            }
            Amount::Records(records @ BAR_FROM_RECORDS..) => {
                self.show_bar(records, 0, "{msg} [{wide_bar}] {pos}/{len}, {eta} left")
            }
            Amount::Bytes(_) | Amount::Records(_) => return,
        }
        let shown = self.bar().as_ref().map(|bar| bar.set_message(printable(task)));
        if shown.is_none() && !matches!(total, Amount::Records(..ANNOUNCE_FROM_RECORDS)) {
            self.status(task, &json!({ "event": "task", "task": task }));
        }
    }

    fn advance(&self, done: u64) {
        self.bar().iter().for_each(|bar| bar.inc(done));
    }

    fn end(&self) {
        self.hide_bar();
    }
}
