//! Parses JSON and reports duplicate keys, of which `serde_json` would keep the last.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::child_path;
use crate::{Code, Problem, Problems};

const MOST_DUPLICATES_REPORTED: usize = 50;

/// The value of `text`, if it is well-formed. `origin` names it in a syntax error.
pub fn parse(text: &str, origin: &str, problems: &mut Problems) -> Option<Value> {
    let mut reader = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let mut duplicates = Vec::new();
    let parsed = Node { path: &String::new, duplicates: &mut duplicates }
        .deserialize(&mut reader)
        .and_then(|value| reader.end().map(|()| value));
    problems.extend(duplicates.into_iter().map(|path| {
        Problem::error(Code::DuplicateKey, format!("`{path}` is given twice"))
            .at(&path)
            .hint("keep only one of them")
    }));
    let report = |error: serde_json::Error| {
        let hint = match error.is_eof() {
            true => "it is empty or cut short: copy or build it again",
            false => "correct the syntax there; JSON has no comments or trailing commas",
        };
        let message = format!("not valid JSON: {error}");
        problems.push(Problem::error(Code::InvalidJson, message).at(origin).hint(hint));
    };
    parsed.map_err(report).ok()
}

struct Node<'a> {
    /// Lazy, because a vocabulary has a node for every token.
    path: &'a dyn Fn() -> String,
    duplicates: &'a mut Vec<String>,
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<Value, D::Error> {
        reader.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        loop {
            let path = || format!("{}[{}]", (self.path)(), items.len());
            match access.next_element_seed(Node { path: &path, duplicates: self.duplicates })? {
                Some(item) => items.push(item),
                None => return Ok(Value::Array(items)),
            }
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            let path = || child_path(&(self.path)(), &key);
            let value =
                access.next_value_seed(Node { path: &path, duplicates: self.duplicates })?;
            if object.contains_key(&key) && self.duplicates.len() < MOST_DUPLICATES_REPORTED {
                self.duplicates.push(path());
            }
            object.insert(key, value);
        }
        Ok(Value::Object(object))
    }
}
