//! A run's results and its plan, as the rows of two short tables.

use recipec_plan::schema::Source;
use recipec_plan::wording::{brief, counted, grouped};
use recipec_plan::{Plan, lower};
use serde::Serialize;
use serde_json::{Value, json};

use crate::chart::number;
use crate::curves::Curves;

type Facts = Vec<(String, String)>;

#[derive(Serialize)]
pub(crate) struct Row {
    name: String,
    /// One for each run.
    values: Vec<String>,
    differs: bool,
}

/// A row for each name that any run has.
pub(crate) fn side_by_side(runs: &[Facts]) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    for (name, _) in runs.iter().flatten() {
        if rows.iter().all(|row| row.name != *name) {
            let value = |facts: &Facts| {
                facts.iter().find(|fact| fact.0 == *name).map(|fact| fact.1.clone())
            };
            let values = Vec::from_iter(runs.iter().map(|facts| value(facts).unwrap_or_default()));
            rows.push(Row {
                name: name.clone(),
                differs: values.iter().any(|value| *value != values[0]),
                values,
            });
        }
    }
    rows
}

pub(crate) fn results(curves: &Curves) -> Facts {
    let Some(last) = &curves.last else { return vec![("Steps".into(), "0".into())] };
    let best =
        curves.best.map(|(step, loss)| format!("{} at step {}", number(loss), grouped(step)));
    let facts = [
        ("Steps", Some(grouped(last.step))),
        ("Tokens", Some(grouped(last.tokens))),
        ("Last loss", Some(number(last.loss))),
        ("Validation loss before", curves.initial_val_loss.map(number)),
        ("Best validation loss", best),
        ("Test loss", last.test_loss.map(number)),
        ("Validation reward margin", last.named.get("val_reward_margin").copied().map(number)),
        ("Validation reward accuracy", last.named.get("val_reward_accuracy").copied().map(number)),
        ("Test reward margin", last.named.get("test_reward_margin").copied().map(number)),
        ("Test reward accuracy", last.named.get("test_reward_accuracy").copied().map(number)),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

pub(crate) fn of_plan(plan: &Plan) -> Facts {
    let (all, trained) = lower(&plan.model).parameter_counts();
    let blocks = &plan.model.decoder.blocks;
    let mut facts = vec![
        ("Recipe".to_owned(), plan.recipe.name.clone()),
        (
            "Parameters".to_owned(),
            grouped(all)
                + &if trained < all {
                    format!(" ({} trained)", grouped(trained))
                } else {
                    String::new()
                },
        ),
        (
            "Decoder".to_owned(),
            format!("{} of width {}", counted(blocks.layers as u64, "layer"), blocks.width),
        ),
    ];
    for (input, sources) in &plan.inputs {
        facts.push((
            format!("--input {input}"),
            Vec::from_iter(sources.iter().map(name_of)).join(", "),
        ));
    }
    facts.extend(plan.recipe.parameters.iter().map(|(name, value)| (name.clone(), shown(value))));
    let data = json!({ "seq_len": plan.data.seq_len, "split": plan.data.split });
    for (section, value) in
        [("data", data), ("train", json!(plan.train)), ("optimizer", json!(plan.optimizer))]
    {
        add_fields(section, &value, &mut facts);
    }
    facts
}

/// Those that are set.
fn add_fields(path: &str, value: &Value, facts: &mut Facts) {
    match value {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, value)| add_fields(&format!("{path}.{key}"), value, facts)),
        _ if [json!(null), json!([]), json!(false), json!(0), json!(0.0)].contains(value) => {}
        _ => facts.push((path.to_owned(), shown(value))),
    }
}

fn shown(value: &Value) -> String {
    value.as_str().map_or_else(|| brief(value), str::to_owned)
}

/// Without its folders, which differ from one run folder to the next.
fn name_of(source: &Source) -> String {
    match source {
        Source::Hub { repository, .. } => format!("hf:{repository}"),
        Source::Inline { name, .. } => format!("{name} (embedded)"),
        Source::File { path, .. }
        | Source::Folder { path, .. }
        | Source::Megatron { path, .. }
        | Source::Images { path, .. } => path.rsplit('/').next().unwrap_or_default().to_owned(),
    }
}
