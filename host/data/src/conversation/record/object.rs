//! A JSON object whose fields are taken one by one, so that what is left is known.

use recipec_plan::wording::{brief, listed};
use serde_json::{Map, Value};

use super::{Result, fault};

#[derive(Clone)]
pub(super) struct Object(Map<String, Value>);

/// What tables write for a field that a record lacks.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.iter().all(Value::is_null),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// A list as it is, nothing as no items, and anything else as one.
pub(super) fn items(value: Value) -> Vec<Value> {
    match value {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        one => vec![one],
    }
}

pub(super) fn text(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Null => Ok(String::new()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        other => Err(fault(
            format!("a message is not text: {}", brief(&other)),
            "give each message a string",
        )),
    }
}

/// A list or an object, which a table holds as JSON text.
pub(super) fn structure(value: Value, what: &str) -> Result<Value> {
    match value {
        _ if is_blank(&value) => Ok(Value::Null),
        Value::String(text) => serde_json::from_str(&text).map_err(|error| {
            let hint = "write it with `json.dumps`; Python's `str` gives another notation";
            fault(format!("{what} is text, and not valid JSON: {error}"), hint)
        }),
        other => Ok(other),
    }
}

impl Object {
    pub fn new(mut fields: Map<String, Value>, ignored: &[String]) -> Self {
        fields.retain(|key, _| !ignored.iter().any(|name| name.eq_ignore_ascii_case(key)));
        Self(fields)
    }

    pub fn of(value: Value, what: &str, ignored: &[String]) -> Result<Self> {
        match structure(value, what)? {
            Value::Object(fields) => Ok(Self::new(fields, ignored)),
            other => Err(fault(
                format!("{what} is not an object: {}", brief(&other)),
                "correct the record",
            )),
        }
    }

    /// Puts the fields of the object under `key` beside the others.
    pub fn flatten(&mut self, key: &str, ignored: &[String]) {
        if self.0.get(key).is_some_and(Value::is_object)
            && let Some(Value::Object(inner)) = self.0.shift_remove(key)
        {
            for (name, value) in Self::new(inner, ignored).0 {
                let name = if self.0.contains_key(&name) { format!("{key}[{name}]") } else { name };
                self.0.insert(name, value);
            }
        }
    }

    /// The key of the first of `names` that has a value, in any letter case.
    pub fn find(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| {
            let keys = self
                .0
                .iter()
                .filter(|(key, value)| key.trim().eq_ignore_ascii_case(name) && !is_blank(value));
            keys.map(|(key, _)| key.as_str()).min_by_key(|key| key != name)
        })
    }

    /// Even without a value.
    pub fn mentions(&self, names: &[&str]) -> bool {
        self.0.keys().any(|key| names.iter().any(|name| key.trim().eq_ignore_ascii_case(name)))
    }

    pub fn get(&self, names: &[&str]) -> &Value {
        self.find(names).map_or(&Value::Null, |key| &self.0[key])
    }

    /// The white space that `take` would take for no value.
    pub fn blank_text(&self, names: &[&str]) -> String {
        let texts = names.iter().filter_map(|name| self.0.get(*name)?.as_str());
        texts.filter(|text| text.trim().is_empty()).collect()
    }

    pub fn take(&mut self, names: &[&str]) -> Value {
        let key = self.find(names).map(str::to_owned);
        key.and_then(|key| self.0.shift_remove(&key)).unwrap_or_default()
    }

    pub fn put(&mut self, name: &str, value: Value) {
        self.0.insert(name.to_owned(), value);
    }

    /// In Energon's notation: the first of `jpg,png` or `json[0][value]` that exists.
    pub fn take_at(&mut self, places: &str) -> Value {
        let at = |place: &str| {
            let mut steps =
                place.trim().split('[').map(|step| step.trim_end_matches(']')).peekable();
            // A shard's JSON object was flattened.
            steps.next_if(|step| *step == "json" && !self.0.contains_key("json"));
            let head = steps.next()?;
            if steps.peek().is_none() {
                return Some(self.take(&[head])).filter(|value| !value.is_null());
            }
            let found =
                steps.try_fold(self.0.get_mut(head)?, |value, step| match step.parse::<usize>() {
                    Ok(index) if value.is_array() => value.get_mut(index),
                    _ => value.get_mut(step),
                });
            found.map(Value::take).filter(|value| !value.is_null())
        };
        places.split(',').find_map(at).unwrap_or_default()
    }

    pub fn keys(&self) -> String {
        listed(self.0.keys())
    }

    /// The fields that were not taken, and have a value.
    pub fn rest(self) -> impl Iterator<Item = String> {
        self.0.into_iter().filter(|(_, value)| !is_blank(value)).map(|(key, _)| key)
    }

    /// For what is inside a conversation, where any field may change its meaning.
    pub fn finish(self, what: &str, inert: &[&str]) -> Result<()> {
        let Some(key) = self.rest().find(|key| !inert.contains(&&*key.to_lowercase())) else {
            return Ok(());
        };
        let hint = format!(
            "remove it; if it has no bearing on what is learned, `--set 'data.fields.ignore=[\"{key}\"]'`"
        );
        Err(fault(format!("{what} has an unknown field: `{key}`"), hint))
    }
}
