//! How two plans differ, and what makes them the same run.

use serde::Serialize;
use serde_json::Value;

use crate::wording::brief;
use crate::{Plan, file_ending, json};

/// Settings that say how a run is executed, not what it computes.
pub const EXECUTION_SETTINGS: [&str; 9] = [
    "parallel",
    "eval",
    "checkpoint",
    "train.micro_batch",
    "train.recompute",
    "train.precision",
    "train.steps",
    "train.epochs",
    "data.max_bad_samples",
];
const RECORDS: [&str; 4] = ["recipe", "skipped", "model.export", "source_settings"];

fn is_within(path: &str, sections: &[&str]) -> bool {
    sections.iter().any(|section| {
        path.strip_prefix(section)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    })
}

pub(crate) fn is_execution_setting(path: &str) -> bool {
    is_within(path, &EXECUTION_SETTINGS)
}

/// What a difference changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// What is computed, so the plans are two runs.
    Result,
    Execution,
    /// Provenance, and where the inputs lie.
    Record,
}

#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub field: String,
    pub effect: Effect,
    pub old: Value,
    pub new: Value,
}

impl std::fmt::Display for Difference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let shown = |value: &Value| {
            if is_compared_whole(&self.field) && !value.is_null() {
                "…".into()
            } else {
                brief(value)
            }
        };
        match [&self.old, &self.new].map(shown) {
            [old, new] if old == new => write!(f, "{} differs", self.field),
            [old, new] => write!(f, "{}: {old} → {new}", self.field),
        }
    }
}

/// Plans are compared as this release reads them, not by a stored hash, so that a field which a
/// later release adds cannot change a run's identity.
pub fn all_differences(old: &Plan, new: &Plan) -> Vec<Difference> {
    let mut found = Vec::new();
    compare(&old.to_json(), &new.to_json(), "", &mut found);
    found
}

/// A line for each field that makes `new` another run than `old`.
pub fn differences(old: &Plan, new: &Plan) -> Vec<String> {
    let all = all_differences(old, new).into_iter();
    all.filter(|found| found.effect == Effect::Result).map(|found| found.to_string()).collect()
}

/// All that decides what its starting model makes of each record, as text. It is equal for the
/// same run, within one release.
pub fn of_start(plan: &Plan) -> String {
    let mut json = plan.to_json();
    json["model"]["export"].take();
    json["data"]["max_bad_samples"].take();
    let sources = json["inputs"]
        .as_object()
        .into_iter()
        .flatten()
        .flat_map(|(_, all)| all.as_array())
        .flatten();
    let contents = Vec::from_iter(sources.map(|source| [&source["digest"], &source["text"]]));
    let sections =
        ["model", "data", "objective", "tokenizers", "processors"].map(|name| &json[name]);
    serde_json::json!([sections, contents, plan.train.seed]).to_string()
}

fn effect_of(path: &str, old: &Value, new: &Value) -> Effect {
    let ending = |name: &Value| name.as_str().map(file_ending);
    let is_content = match path.split_once("].").filter(|_| path.starts_with("inputs.")) {
        Some((_, "digest" | "text")) => true,
        Some((_, "name")) => ending(old) != ending(new),
        Some(_) => false,
        None => !is_within(path, &RECORDS),
    };
    match is_content {
        _ if is_execution_setting(path) => Effect::Execution,
        true => Effect::Result,
        false => Effect::Record,
    }
}

/// A vocabulary, or a map of tensors, would differ in thousands of places.
fn is_compared_whole(path: &str) -> bool {
    [
        ".codec",
        ".added_tokens",
        ".stored",
        "model.export",
        "source_settings",
        ".plain_scales",
        ".unquantized",
    ]
    .iter()
    .any(|ending| path.ends_with(ending))
}

fn compare(old: &Value, new: &Value, path: &str, found: &mut Vec<Difference>) {
    let is_whole = is_compared_whole(path);
    match (old, new) {
        _ if old == new => {}
        (Value::Object(before), Value::Object(after)) if !is_whole => {
            let added = after.keys().filter(|key| !before.contains_key(*key));
            for key in before.keys().chain(added) {
                compare(&old[key], &new[key], &json::child_path(path, key), found);
            }
        }
        (Value::Array(before), Value::Array(after)) if !is_whole && before.len() == after.len() => {
            for (index, (old, new)) in before.iter().zip(after).enumerate() {
                compare(old, new, &format!("{path}[{index}]"), found);
            }
        }
        _ => found.push(Difference {
            field: path.to_owned(),
            effect: effect_of(path, old, new),
            old: old.clone(),
            new: new.clone(),
        }),
    }
}
