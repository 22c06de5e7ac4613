//! A peer's keys. Reading one takes it out, so that those which are left can be refused.

use std::cell::RefCell;

use recipec_plan::wording::brief;
use recipec_plan::{Code, Problem, Problems, Result};
use serde_json::{Map, Value};

use crate::yaml::YamlFile;

/// Each key that cannot be translated, with the reason.
#[derive(Default)]
pub(super) struct Refusals(RefCell<Vec<(String, String)>>);

impl Refusals {
    /// Fails unless the user drops just these keys. Returns them.
    pub fn settle(&self, file: &YamlFile, dropped: &[String]) -> Result<Vec<String>> {
        let (refusals, mut problems) = (self.0.borrow(), Problems::default());
        for (key, reason) in refusals.iter().filter(|(key, _)| !dropped.contains(key)) {
            let problem = Problem::error(
                Code::UnsupportedInput,
                format!("`{key}` cannot be translated: {reason}"),
            );
            problems.push(
                problem
                    .at(file.place_of(key))
                    .hint(format!("to train without it, add `--drop {key}`")),
            );
        }
        for key in dropped.iter().filter(|key| refusals.iter().all(|(known, _)| known != *key)) {
            let problem = Problem::error(Code::NoEffect, format!("`{key}` needs no dropping"));
            problems.push(
                problem.at("--drop").hint("leave it out; to change a setting, edit the new file"),
            );
        }
        problems.require(Some(dropped.to_vec()))
    }
}

pub(super) struct Config<'a> {
    keys: Map<String, Value>,
    /// What its keys' names start with.
    prefix: String,
    refusals: &'a Refusals,
}

/// `names` may end in `*`.
fn is_among(key: &str, names: &str) -> bool {
    names
        .split_whitespace()
        .any(|name| name.strip_suffix('*').map_or(key == name, |it| key.starts_with(it)))
}

impl<'a> Config<'a> {
    /// A key without a value is as if it were absent.
    pub fn new(keys: Value, prefix: &str, refusals: &'a Refusals) -> Self {
        let mut keys = keys.as_object().cloned().unwrap_or_default();
        keys.retain(|_, value| !value.is_null());
        Self { keys, prefix: prefix.to_owned(), refusals }
    }

    pub fn child(&self, name: &str, keys: Value) -> Self {
        Self::new(keys, &format!("{}{name}.", self.prefix), self.refusals)
    }

    pub fn section(&mut self, key: &str) -> Self {
        let keys = self.typed(key, "a map", |value| value.is_object().then(|| value.clone()));
        self.child(key, keys.unwrap_or_default())
    }

    pub fn refuse(&self, key: &str, reason: impl Into<String>) {
        let (key, mut refusals) = (format!("{}{key}", self.prefix), self.refusals.0.borrow_mut());
        if refusals.iter().all(|(known, _)| *known != key) {
            refusals.push((key, reason.into()));
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn is_text(&self, key: &str) -> bool {
        self.keys.get(key).is_some_and(Value::is_string)
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.keys.shift_remove(key)
    }

    fn typed<T>(&mut self, key: &str, kind: &str, read: impl Fn(&Value) -> Option<T>) -> Option<T> {
        let value = self.take(key)?;
        read(&value).or_else(|| {
            self.refuse(key, format!("{} is not {kind}", brief(&value)));
            None
        })
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.typed(key, "text", |value| value.as_str().map(str::to_owned))
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        // Their YAML is of an older version, in which these are booleans.
        self.typed(key, "true or false", |value| {
            match value.as_str().map(str::to_lowercase).as_deref() {
                Some("yes" | "on" | "true") => Some(true),
                Some("no" | "off" | "false") => Some(false),
                _ => value.as_bool(),
            }
        })
    }

    pub fn number(&mut self, key: &str) -> Option<f64> {
        self.typed(key, "a number", number)
    }

    pub fn count(&mut self, key: &str) -> Option<u64> {
        let whole = |value: &Value| {
            number(value).filter(|it| it.fract() == 0.0 && (0.0..1e15).contains(it))
        };
        self.typed(key, "a whole number", whole).map(|count| count as u64)
    }

    /// A list of texts, or one text with commas.
    pub fn names(&mut self, key: &str) -> Option<Vec<String>> {
        self.typed(key, "a list of names", |value| match value {
            Value::String(text) => {
                Some(text.split(',').map(|name| name.trim().to_owned()).collect())
            }
            list => list.as_array()?.iter().map(|name| Some(name.as_str()?.to_owned())).collect(),
        })
    }

    /// What `choices` give for the key's text.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text(key)?;
        let found = choices.iter().find(|(names, _)| is_among(&text, names)).map(|choice| choice.1);
        found.or_else(|| {
            self.refuse(key, format!("recipec has no `{text}`"));
            None
        })
    }

    /// For a key that is harmless only with one of these values.
    pub fn expect(&mut self, key: &str, harmless: &[Value]) {
        let is_equal =
            |a: &Value, b: &Value| a == b || number(a).is_some_and(|it| Some(it) == number(b));
        if let Some(value) =
            self.take(key).filter(|value| !harmless.iter().any(|it| is_equal(it, value)))
        {
            self.refuse(key, format!("recipec has no {}", brief(&value)));
        }
    }

    /// Refuses what is left, but for `inert` keys, and `switches` that are off.
    pub fn finish(&mut self, inert: &str, switches: &str) {
        for (key, value) in std::mem::take(&mut self.keys) {
            if !(is_among(&key, inert) || (value == false && is_among(&key, switches))) {
                self.refuse(&key, "recipec has nothing like it");
            }
        }
    }
}

fn number(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .or_else(|| value.as_str()?.replace('_', "").parse().ok())
        .filter(|it: &f64| it.is_finite())
}
