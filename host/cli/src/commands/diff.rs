//! `diff`.

use std::path::Path;

use recipec_data::read_plan;
use recipec_plan::Result;
use recipec_plan::identity::{Effect, all_differences};
use recipec_plan::wording::grouped;
use recipec_report::{StepMetrics, read_metrics};
use recipec_store::layout;
use serde_json::{Value, json};

use super::preparing::plan_file;
use crate::arguments::Diff;
use crate::console::Console;

const HEADINGS: [(Effect, &str); 3] = [
    (Effect::Result, "these change what is computed:"),
    (Effect::Execution, "these change only how it is executed, and for how long:"),
    (Effect::Record, "these are only records:"),
];

pub fn diff(Diff { a, b }: &Diff, console: &Console) -> Result<()> {
    let read = |path: &Path| read_plan(&plan_file(path, console)?);
    let differences = all_differences(&read(a)?, &read(b)?);
    let mut lines = Vec::new();
    for (effect, heading) in HEADINGS {
        let mut own =
            differences.iter().filter(|difference| difference.effect == effect).peekable();
        lines.extend(own.peek().map(|_| heading.to_owned()));
        lines.extend(own.map(|difference| format!("  {difference}")));
    }
    lines.extend(differences.is_empty().then(|| "the plans are the same".to_owned()));
    let same_run = differences.iter().all(|difference| difference.effect != Effect::Result);
    let mut value = json!({ "same_run": same_run, "differences": differences });
    if layout::is_run(a) && layout::is_run(b) {
        let [a, b] = [read_metrics(a)?, read_metrics(b)?].map(Vec::from_iter);
        value["runs"] = compare_runs([&a, &b], &mut lines);
    }
    console.report_result(&lines.join("\n"), &value)
}

fn compare_runs([a, b]: [&[StepMetrics]; 2], lines: &mut Vec<String>) -> Value {
    let last = |field: fn(&StepMetrics) -> Option<f64>| {
        [a, b].map(|steps| steps.iter().rev().find_map(field))
    };
    let figures = [
        ("step", 0, last(|metrics| Some(metrics.step as f64))),
        ("tokens", 0, last(|metrics| Some(metrics.tokens as f64))),
        ("loss", 4, last(|metrics| Some(metrics.loss))),
        ("val_loss", 4, last(|metrics| metrics.val_loss)),
        ("test_loss", 4, last(|metrics| metrics.test_loss)),
    ];
    let mut value = json!({});
    lines.push("the runs' latest figures:".to_owned());
    for (name, digits, pair) in figures.into_iter().filter(|(.., pair)| *pair != [None, None]) {
        let [old, new] =
            pair.map(|figure| figure.map_or("none".into(), |figure| format!("{figure:.digits$}")));
        lines.push(format!("  {name}: {old} → {new}"));
        let exact = |figure: f64| if digits == 0 { json!(figure as u64) } else { json!(figure) };
        value[name] = json!({ "old": pair[0].map(exact), "new": pair[1].map(exact) });
    }
    let parting = a.iter().zip(b).find(|(a, b)| a.loss != b.loss).map(|(a, _)| a.step);
    lines.push(match parting {
        Some(step) => format!("their losses first differ at step {}", grouped(step)),
        None => format!(
            "their losses are identical over the {} steps that both have",
            grouped(a.len().min(b.len()) as u64)
        ),
    });
    value["first_different_step"] = parting.into();
    value
}
