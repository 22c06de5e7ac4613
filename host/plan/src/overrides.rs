//! `--set KEY=VALUE`.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::identity::{EXECUTION_SETTINGS, is_execution_setting};
use crate::wording::{listed, nearest, suggestion};
use crate::{Code, Problem, Problems, json, json_schema};

pub const SECTIONS: [&str; 6] = ["data", "train", "optimizer", "parallel", "eval", "checkpoint"];

/// Setting one field of a pair clears the other.
pub const ALTERNATIVES: [(&str, [&str; 2]); 3] = [
    ("train", ["steps", "epochs"]),
    ("optimizer.schedule", ["warmup_steps", "warmup_ratio"]),
    ("optimizer.schedule", ["min_lr", "min_lr_ratio"]),
];

/// A recipe parameter (a plain key) or an override of a plan field (a dotted key).
#[derive(Clone, Debug)]
pub struct Setting {
    pub key: String,
    pub text: String,
}

impl FromStr for Setting {
    type Err = String;

    fn from_str(argument: &str) -> Result<Self, String> {
        match argument.split_once('=') {
            Some((key, text)) if !key.trim().is_empty() => {
                Ok(Self { key: key.trim().to_owned(), text: text.to_owned() })
            }
            _ => Err("expected KEY=VALUE".to_owned()),
        }
    }
}

impl Setting {
    pub fn is_override(&self) -> bool {
        self.key.contains('.')
    }

    /// Reads the text as the field's type. What does not parse stays a string, and the schema
    /// check then says what was expected.
    fn value(&self, schema: &Value, problems: &mut Problems) -> Value {
        let is_structured = json::allows(schema, "array") || json::allows(schema, "object");
        if is_structured && self.text.trim_start().starts_with(['[', '{']) {
            let parsed = json::parse(&self.text, &self.key, problems);
            return parsed.unwrap_or_else(|| schema["default"].clone());
        }
        if json::allows(&schema["items"], "string") {
            let names = self.text.split(',').map(str::trim);
            return names.filter(|name| !name.is_empty()).collect();
        }
        let number = |text: &str| serde_json::Number::from_f64(text.trim().parse().ok()?);
        if json::allows(&schema["items"], "number")
            && let Some(numbers) = self.text.split(',').map(number).collect()
        {
            return numbers;
        }
        let parsed = serde_json::from_str(&self.text.to_lowercase())
            .ok()
            .or_else(|| number(&self.text).map(Value::Number));
        let is_text = json::allows(schema, "string");
        match parsed {
            Some(Value::Null) if json::allows(schema, "null") => Value::Null,
            Some(number @ Value::Number(_)) if !is_text || json::allows(schema, "integer") => {
                number
            }
            Some(flag @ Value::Bool(_)) if !is_text => flag,
            _ => self.text.as_str().into(),
        }
    }
}

/// The plain keys among `settings`, checked against a recipe's parameter schema.
pub fn parameters(
    settings: &[Setting],
    schema: &Value,
    problems: &mut Problems,
) -> Map<String, Value> {
    let declared = || schema["properties"].as_object().into_iter().flat_map(Map::keys);
    let mut values = Value::Object(Map::new());
    for setting in settings.iter().filter(|setting| !setting.is_override()) {
        let key = &setting.key;
        if let Some(field) = schema["properties"].get(key) {
            values[key] = setting.value(field, problems);
            continue;
        }
        let hint = match field_named(key) {
            Some(path) => format!("did you mean `{path}`?"),
            None => suggestion(key, declared()),
        };
        let message = format!("the recipe has no parameter `{key}`");
        problems.push(Problem::error(Code::UnknownKey, message).at(key).hint(hint));
    }
    let mut found = Problems::default();
    json::check(&mut values, schema, "", &mut found);
    problems.extend(found.into_iter().map(|problem| match problem.at.clone() {
        Some(key)
            if problem.code == String::from(Code::MissingKey) && !key.contains(['.', '[']) =>
        {
            problem.hint(format!("give it with `--set {key}=VALUE`"))
        }
        _ => problem,
    }));
    values.sort_all_objects();
    values.as_object().cloned().unwrap_or_default()
}

/// Applies the dotted keys among `settings` to a draft or plan, in order.
pub fn apply(settings: &[Setting], document: &mut Value, problems: &mut Problems) {
    for setting in settings.iter().filter(|setting| setting.is_override()) {
        let Some(schema) = problems.recover(field_schema(&setting.key)) else { continue };
        let value = setting.value(schema, problems);
        let (section, field) = setting.key.rsplit_once('.').unwrap_or_default();
        // A section that is no object is reported by the schema check.
        let Some(object) = object_at(document, section) else { continue };
        for (_, pair) in ALTERNATIVES.iter().filter(|(within, _)| *within == section) {
            if pair.contains(&field) && !value.is_null() {
                object.retain(|key, _| !pair.contains(&key.as_str()));
            }
        }
        object.insert(field.to_owned(), value);
    }
}

/// Like [`apply`] for a built plan, where only execution settings may change.
pub fn apply_execution(settings: &[Setting], document: &mut Value, problems: &mut Problems) {
    for setting in settings {
        let key = &setting.key;
        let is_unknown = setting.is_override() && field_schema(key).is_err();
        if is_unknown || is_execution_setting(key) {
            apply(std::slice::from_ref(setting), document, problems);
        } else {
            let message = format!("`{key}` cannot be set on a plan that is already built");
            let hint = format!(
                "build the recipe again with it; a plan takes only {}",
                listed(EXECUTION_SETTINGS)
            );
            problems.push(Problem::error(Code::NotExecutionSetting, message).at(key).hint(hint));
        }
    }
}

fn object_at<'a>(document: &'a mut Value, path: &str) -> Option<&'a mut Map<String, Value>> {
    path.split('.').try_fold(document.as_object_mut()?, |object, key| {
        let section = object.entry(key).or_insert(Value::Null);
        if section.is_null() {
            *section = Map::new().into();
        }
        section.as_object_mut()
    })
}

/// The schema of every field that can be overridden, by dotted path.
fn fields() -> Vec<(String, &'static Value)> {
    let section = |name: &str| (name.to_owned(), &json_schema()["properties"][name]);
    let mut found = Vec::from(SECTIONS.map(section));
    let mut next = 0;
    while let Some((path, schema)) = found.get(next).cloned() {
        let children = schema["properties"].as_object().into_iter().flatten();
        found.extend(children.map(|(key, child)| (json::child_path(&path, key), child)));
        next += 1;
    }
    found.split_off(SECTIONS.len())
}

/// The path of a field that was named without its section, in the wrong one, or as other trainers name it.
fn field_named(name: &str) -> Option<String> {
    let name = match name {
        "batch_size" | "batch" | "global_batch_size" => "global_batch",
        "micro_batch_size" | "per_device_train_batch_size" => "micro_batch",
        "learning_rate" => "lr",
        "max_steps" => "steps",
        "num_train_epochs" | "max_epochs" => "epochs",
        own => own,
    };
    let mut paths = fields().into_iter().map(|(path, _)| path);
    paths.find(|path| path.rsplit('.').next() == Some(name))
}

/// Where a setting belongs that a plan has in the wrong section.
pub(crate) fn proper_place(path: &str) -> Option<String> {
    let (section, name) = path.split_once('.')?;
    field_named(name).filter(|_| SECTIONS.contains(&section))
}

fn field_schema(key: &str) -> crate::Result<&'static Value> {
    let fields = fields();
    if let Some((_, schema)) = fields.iter().find(|(path, _)| path == key) {
        return Ok(schema);
    }
    let (section, name) = key.rsplit_once('.').unwrap_or_default();
    let siblings: Vec<_> = fields
        .iter()
        .filter_map(|(path, _)| path.rsplit_once('.').filter(|(within, _)| *within == section))
        .map(|(_, name)| name)
        .collect();
    let near = nearest(name, siblings.iter().copied()).map(|near| json::child_path(section, near));
    let hint = match field_named(name).or(near) {
        Some(path) => format!("did you mean `{path}`?"),
        None if !siblings.is_empty() => format!("`{section}` has {}", listed(siblings)),
        None => format!(
            "a dotted key starts with one of {}; the model is set through the recipe's parameters",
            listed(SECTIONS)
        ),
    };
    Err(Problem::error(Code::UnknownKey, format!("unknown key `{key}`")).at(key).hint(hint).into())
}
