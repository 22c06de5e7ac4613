//! What makes two plans the same run.

use serde_json::Value;

use crate::wording::brief;
use crate::{Plan, json};

/// Settings that say how a run is executed, not what it computes.
pub const EXECUTION_SETTINGS: [&str; 8] = [
    "parallel",
    "eval",
    "checkpoint",
    "train.micro_batch",
    "train.recompute",
    "train.precision",
    "train.steps",
    "train.epochs",
];

pub(crate) fn is_execution_setting(path: &str) -> bool {
    EXECUTION_SETTINGS.iter().any(|setting| {
        path.strip_prefix(setting).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    })
}

/// A line for each field that makes `new` another run than `old`.
///
/// Plans are compared as this release reads them, not by a stored hash, so that a field which a
/// later release adds cannot change a run's identity.
pub fn differences(old: &Plan, new: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    compare(&old.to_json(), &new.to_json(), "", &mut lines);
    lines
}

fn is_incidental(path: &str) -> bool {
    let is_location = path.starts_with("inputs.")
        && path.contains("].")
        && !path.ends_with("].digest")
        && !path.ends_with("].text");
    path == "recipe" || path == "model.export" || is_location || is_execution_setting(path)
}

fn compare(old: &Value, new: &Value, path: &str, lines: &mut Vec<String>) {
    // A file's ending decides how it is read.
    let ending = |name: &Value| {
        Some(name.as_str()?.trim_end_matches(".gz").rsplit_once('.')?.1.to_lowercase())
    };
    let is_read_otherwise = path.ends_with("].name") && ending(old) != ending(new);
    if old == new || (is_incidental(path) && !is_read_otherwise) {
        return;
    }
    match (old, new) {
        _ if path.starts_with("tokenizers.") => lines.push(format!("{path} differs")),
        (Value::Object(before), Value::Object(after)) => {
            let added = after.keys().filter(|key| !before.contains_key(*key));
            for key in before.keys().chain(added) {
                compare(&old[key], &new[key], &json::child_path(path, key), lines);
            }
        }
        (Value::Array(before), Value::Array(after)) if before.len() == after.len() => {
            for (index, (old, new)) in before.iter().zip(after).enumerate() {
                compare(old, new, &format!("{path}[{index}]"), lines);
            }
        }
        _ => lines.push(format!("{path}: {} → {}", brief(old), brief(new))),
    }
}
