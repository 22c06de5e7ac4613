//! A run's progress: a bar on a terminal, and otherwise a plain line every few seconds.

use std::cell::{Cell, OnceCell};
use std::path::Path;
use std::time::{Duration, Instant};

use recipec_plan::estimate::Execution;
use recipec_plan::wording::grouped;
use recipec_plan::{Problem, Result};
use recipec_report::StepMetrics;
use recipec_train::{Metrics, Observer, Start};
use serde_json::{Value, json};

use crate::console::Console;

const LINE_EVERY: Duration = Duration::from_secs(5);

pub struct TrainingDisplay<'a> {
    console: &'a Console,
    /// Once the run has its folder.
    on_start: &'a dyn Fn() -> Result<()>,
    start: OnceCell<(Start, Instant)>,
    last_line: Cell<Option<Instant>>,
}

impl<'a> TrainingDisplay<'a> {
    pub fn new(console: &'a Console, on_start: &'a dyn Fn() -> Result<()>) -> Self {
        Self { console, on_start, start: OnceCell::new(), last_line: Cell::new(None) }
    }
}

impl Drop for TrainingDisplay<'_> {
    fn drop(&mut self) {
        self.console.hide_bar();
    }
}

impl Observer for TrainingDisplay<'_> {
    fn problem(&self, problem: &Problem) {
        self.console.problem(problem);
    }

    fn started(&self, start: &Start) {
        (self.on_start)()
            .err()
            .into_iter()
            .flatten()
            .for_each(|it| self.problem(&it.into_warning()));
        let action = match start.resumed_at {
            0 => "training".to_owned(),
            step => format!("resuming after step {step}"),
        };
        let text = format!("{action} {}", setting_of(start));
        self.console.status(&text, &event("start", json!(start)));
        self.console.show_bar(start.last_step, start.resumed_at, "[{wide_bar}] {pos}/{len}  {msg}");
        _ = self.start.set((start.clone(), Instant::now()));
    }

    fn stepped(&self, metrics: &StepMetrics) {
        let Some((start, since)) = self.start.get() else { return };
        let StepMetrics { step, loss, tokens_per_s, .. } = *metrics;
        if let Some(before) = metrics.initial_val_loss.filter(|_| !self.console.json) {
            let text = format!("validation loss before training {}", shown_loss(before));
            self.console.status(&text, &Value::Null);
        }
        let seconds_per_step = since.elapsed().as_secs_f64() / (step - start.resumed_at) as f64;
        let left = clock(seconds_per_step * (start.last_step - step) as f64);
        let state = format!(
            "loss {}  {} tokens/s  {left} left",
            shown_loss(loss),
            grouped(tokens_per_s as u64)
        );

        let on_bar = self.console.bar().as_ref().map(|bar| {
            bar.set_message(state.clone());
            bar.set_position(step);
        });
        let is_due = self.last_line.get().is_none_or(|last| last.elapsed() >= LINE_EVERY);
        if self.console.json || metrics.val_loss.is_some() || (on_bar.is_none() && is_due) {
            let validation = metrics.val_loss.map(|loss| {
                format!(
                    "  validation loss {}{}",
                    shown_loss(loss),
                    shown_rewards(&metrics.named, "val_")
                )
            });
            let text = format!(
                "step {step}/{}  {state}{}",
                start.total_steps,
                validation.unwrap_or_default()
            );
            self.console.status(&text, &event("step", json!(metrics)));
            self.last_line.set(Some(Instant::now()));
        }
    }

    fn saved(&self, checkpoint: &Path) {
        let path = checkpoint.display().to_string();
        self.console.status(
            &format!("saved {path}"),
            &event(
                "save",
                json!({ "checkpoint": path, "live_bytes": crate::allocator::live_bytes() }),
            ),
        );
    }
}

/// With enough digits that it never looks like zero.
pub fn shown_loss(loss: f64) -> String {
    if loss >= 1e-3 { format!("{loss:.4}") } else { format!("{loss:.1e}") }
}

/// What follows the loss of a preference run. `part` starts the metrics' names.
pub fn shown_rewards(metrics: &Metrics, part: &str) -> String {
    let [margin, accuracy] =
        ["margin", "accuracy"].map(|name| metrics.get(&format!("{part}reward_{name}")));
    let margin = margin.map(|margin| format!(", reward margin {margin:.3}"));
    margin
        .into_iter()
        .chain(accuracy.map(|share| format!(", accuracy {:.1}%", 100.0 * share)))
        .collect()
}

fn setting_of(Start { device, threads, execution, .. }: &Start) -> String {
    let Execution { ranks, shard, precision } = execution;
    let shard = format!("{shard:?}").to_lowercase();
    let precision = format!("{precision:?}").to_lowercase();
    match (&**device, ranks) {
        ("CPU", 1) => format!("on the CPU in {precision}, with {threads} threads"),
        (_, 1) => format!("on {device} in {precision}"),
        _ => format!("on {ranks} × {device} in {precision}, with `parallel.shard={shard}`"),
    }
}

fn event(name: &str, mut fields: Value) -> Value {
    fields["event"] = name.into();
    fields
}

pub fn clock(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}
