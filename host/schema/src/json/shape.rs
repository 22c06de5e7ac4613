//! Checks a value against the part of JSON Schema that plans and manifests use.
//!
//! Unlike a general validator it removes what it rejects. What is left usually still
//! deserializes, so the checks between fields run in the same pass.

use serde_json::{Map, Value};

use super::child_path;
use crate::wording::{brief, listed, suggestion};
use crate::{Code, Problem, Problems};

/// Reports every mismatch under `at`. Returns whether the repaired value fits the schema.
pub fn check(value: &mut Value, schema: &Value, at: &str, problems: &mut Problems) -> bool {
    if let Some(branches) = branches(schema) {
        return check_branches(value, schema, branches, at, problems);
    }
    if let Some(whole) = as_whole_number(value).filter(|_| allows(schema, "integer")) {
        *value = whole.into();
    }
    if !accepts_type(schema, value) {
        problems.push(wrong_type(value, schema, at));
        return false;
    }
    let problem = match value {
        Value::Object(object) => return check_object(object, schema, at, problems),
        Value::Array(items) => return check_array(items, schema, at, problems),
        Value::String(text) => unknown_choice(text, &choices(schema), at),
        Value::Number(_) => out_of_range(value, schema, at),
        Value::Null | Value::Bool(_) => None,
    };
    let fits = problem.is_none();
    problems.extend(problem);
    fits
}

/// Whether the schema, or one of its alternatives, names the JSON type `name`.
pub fn allows(schema: &Value, name: &str) -> bool {
    types(schema).contains(&name)
}

fn branches(schema: &Value) -> Option<&Vec<Value>> {
    schema["oneOf"].as_array().or(schema["anyOf"].as_array())
}

fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
        _ => value.as_str().into_iter().collect(),
    }
}

fn types(schema: &Value) -> Vec<&str> {
    match branches(schema) {
        Some(branches) => branches.iter().flat_map(types).collect(),
        None => strings(&schema["type"]),
    }
}

/// The strings that the schema allows; none if it allows any.
pub fn choices(schema: &Value) -> Vec<&str> {
    match branches(schema) {
        Some(branches) => branches.iter().flat_map(choices).collect(),
        None => [strings(&schema["enum"]), strings(&schema["const"])].concat(),
    }
}

/// `1e5` is a common way to write a step count.
fn as_whole_number(value: &Value) -> Option<i64> {
    let number = value.as_f64().filter(|_| value.is_f64())?;
    (number.fract() == 0.0 && number.abs() < 9e15).then_some(number as i64)
}

fn accepts_type(schema: &Value, value: &Value) -> bool {
    let types = types(schema);
    let matches = |name: &&str| match *name {
        "null" => value.is_null(),
        "boolean" => value.is_boolean(),
        "integer" => value.is_u64() || value.is_i64() || as_whole_number(value).is_some(),
        "number" => value.is_number(),
        "string" => value.is_string(),
        "array" => value.is_array(),
        _ => value.is_object(),
    };
    types.is_empty() || types.iter().any(matches)
}

fn wrong_type(value: &Value, schema: &Value, at: &str) -> Problem {
    let choices = choices(schema);
    let mut expected: Vec<_> = types(schema)
        .into_iter()
        .map(|name| match name {
            "boolean" => "true or false".to_owned(),
            "integer" => "a whole number".to_owned(),
            "string" if !choices.is_empty() => listed(&choices),
            "array" => "a JSON list".to_owned(),
            "object" => "a JSON object".to_owned(),
            "null" => "null".to_owned(),
            other => format!("a {other}"),
        })
        .collect();
    expected.dedup();
    let is_not_finite = |text: &str| text.parse().is_ok_and(|number: f64| !number.is_finite());
    if let Some(text) = value.as_str().filter(|text| is_not_finite(text)) {
        let problem =
            Problem::error(Code::InvalidValue, format!("`{text}` is not a finite number"));
        return problem.at(at).hint(format!("use {}", expected.join(" or ")));
    }
    Problem::error(Code::WrongType, format!("{} has the wrong type", brief(value)))
        .at(at)
        .hint(format!("use {}", expected.join(" or ")))
}

fn unknown_choice(text: &str, choices: &[&str], at: &str) -> Option<Problem> {
    (!choices.is_empty() && !choices.contains(&text)).then(|| {
        let message = format!("{} is not one of {}", brief(&text.into()), listed(choices));
        Problem::error(Code::InvalidValue, message).at(at).hint(suggestion(text, choices))
    })
}

fn out_of_range(value: &Value, schema: &Value, at: &str) -> Option<Problem> {
    let number = value.as_f64()?;
    let widest = (schema["format"] == "uint32").then_some(f64::from(u32::MAX));
    let bound = |key: &str| schema[key].as_f64();
    let broken = [
        ("at least", bound("minimum").filter(|&bound| number < bound)),
        ("above", bound("exclusiveMinimum").filter(|&bound| number <= bound)),
        ("at most", bound("maximum").or(widest).filter(|&bound| number > bound)),
        ("below", bound("exclusiveMaximum").filter(|&bound| number >= bound)),
    ];
    let (relation, bound) = broken.into_iter().find_map(|(text, bound)| Some((text, bound?)))?;
    let bound = format!("{bound:?}");
    let hint = format!("use a number that is {relation} {}", bound.trim_end_matches(".0"));
    Some(Problem::error(Code::InvalidValue, format!("{value} is out of range")).at(at).hint(hint))
}

fn missing(key: &str, at: &str, choices: &[&str]) -> Problem {
    let hint = match choices {
        [] => "add it; `recipec schema` describes every field".to_owned(),
        _ => format!("add it, as one of {}", listed(choices)),
    };
    let message = format!("the required field `{key}` is missing");
    Problem::error(Code::MissingKey, message).at(child_path(at, key)).hint(hint)
}

/// Alternatives differ in their type, their constant, or the constant in their `kind` field.
fn check_branches(
    value: &mut Value,
    schema: &Value,
    branches: &[Value],
    at: &str,
    problems: &mut Problems,
) -> bool {
    let fitting: Vec<_> = branches.iter().filter(|branch| accepts_type(branch, value)).collect();
    let problem = match (&fitting[..], &*value) {
        ([], _) => Some(wrong_type(value, schema, at)),
        (_, Value::String(text)) if fitting.iter().all(|branch| !choices(branch).is_empty()) => {
            let problem = unknown_choice(text, &choices(schema), at);
            match allows(schema, "integer") {
                true => problem.map(|problem| {
                    problem.hint(format!("use {}, or a whole number", listed(choices(schema))))
                }),
                false => problem,
            }
        }
        ([first, ..], _) if kind_of(first).is_none() => return check(value, first, at, problems),
        _ => {
            let kinds: Vec<_> = fitting.iter().filter_map(|branch| kind_of(branch)).collect();
            let kind = value["kind"].as_str();
            if let Some(branch) = fitting.iter().find(|branch| kind_of(branch) == kind) {
                return check(value, branch, at, problems);
            }
            match kind {
                Some(kind) => unknown_choice(kind, &kinds, &child_path(at, "kind")),
                None => Some(missing("kind", at, &kinds)),
            }
        }
    };
    let fits = problem.is_none();
    problems.extend(problem);
    fits
}

fn kind_of(branch: &Value) -> Option<&str> {
    branch["properties"]["kind"]["const"].as_str()
}

fn check_object(
    object: &mut Map<String, Value>,
    schema: &Value,
    at: &str,
    problems: &mut Problems,
) -> bool {
    let properties = &schema["properties"];
    let required = strings(&schema["required"]);
    for key in required.iter().filter(|key| !object.contains_key(**key)) {
        problems.push(missing(key, at, &choices(&properties[key])));
    }
    let others = match schema.get("additionalProperties") {
        Some(Value::Bool(false)) => None,
        None if properties.is_object() => None,
        others => Some(others.unwrap_or(&Value::Null)),
    };
    let mut entries_fit = true;
    object.retain(|key, value| {
        if problems.is_full() {
            entries_fit = false;
            return true;
        }
        let path = child_path(at, key);
        match (properties.get(key), others) {
            (Some(field), _) => check(value, field, &path, problems),
            // Dropping an entry of a map would make references to it look broken.
            (None, Some(entry)) => {
                entries_fit &= check(value, entry, &path, problems);
                true
            }
            (None, None) => {
                let known = properties.as_object().into_iter().flat_map(Map::keys);
                let problem = Problem::error(Code::UnknownKey, format!("unknown key `{key}`"));
                problems.push(problem.at(path).hint(suggestion(key, known)));
                false
            }
        }
    });
    entries_fit && required.iter().all(|key| object.contains_key(*key))
}

fn check_array(items: &mut [Value], schema: &Value, at: &str, problems: &mut Problems) -> bool {
    let count = items.len() as u64;
    let allowed = count
        .max(schema["minItems"].as_u64().unwrap_or(0))
        .min(schema["maxItems"].as_u64().unwrap_or(u64::MAX));
    if allowed != count {
        let bound = if schema["minItems"] == schema["maxItems"] { "" } else { "at most " };
        let problem = Problem::error(Code::InvalidValue, format!("the list has {count} items"));
        problems.push(problem.at(at).hint(format!("give {bound}{allowed}")));
        return false;
    }
    let mut fits = true;
    for (index, item) in items.iter_mut().enumerate() {
        if problems.is_full() {
            return false;
        }
        fits &= check(item, &schema["items"], &format!("{at}[{index}]"), problems);
    }
    fits
}
