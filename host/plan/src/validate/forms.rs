//! A stack is a graph or its short form, which a JSON Schema cannot say clearly.

use serde_json::Value;

use crate::{Code, Problem, Problems};

const SHORT_FORM: [&str; 3] = ["norm", "attention", "mlp"];

/// Whether each stack among `parts` has one whole form. Beside a graph, the other is removed.
pub fn check_forms(parts: Option<&mut Value>, problems: &mut Problems) -> bool {
    let mut is_whole = true;
    for (part, fields) in parts.and_then(Value::as_object_mut).into_iter().flatten() {
        let Some(blocks) = fields.get_mut("blocks").and_then(Value::as_object_mut) else {
            continue;
        };
        let has_graph = blocks.get("graph").is_some_and(|graph| !graph.is_null());
        for key in SHORT_FORM {
            let problem = if has_graph && blocks.shift_remove(key).is_some() {
                let message = format!("the layers are a graph, so `{key}` has no effect");
                Problem::error(Code::Conflict, message).hint("change the graph's nodes instead")
            } else if !has_graph && !blocks.contains_key(key) {
                is_whole = false;
                let message = format!("the required field `{key}` is missing");
                Problem::error(Code::MissingKey, message)
                    .hint("add it, or a `graph`; `recipec schema` describes every field")
            } else {
                continue;
            };
            problems.push(problem.at(format!("model.{part}.blocks.{key}")));
        }
    }
    is_whole
}
