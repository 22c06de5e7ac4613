//! Parses JSON in bounded memory, and reports duplicate keys, of which `serde_json` would keep the
//! last.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::child_path;
use crate::{Code, Problem, Problems};

const MOST_DUPLICATES_REPORTED: usize = 50;
/// A value takes far more memory than text, and a list or an object more again. This is room for
/// a vocabulary of 256,000 tokens with its merges.
const MOST_VALUES: u64 = 4_000_000;
const VALUES_PER_LIST: u64 = 2;
const VALUES_PER_OBJECT: u64 = 6;

/// The value of `text`, if it is well-formed. `origin` names it in a syntax error.
pub fn parse(text: &str, origin: &str, problems: &mut Problems) -> Option<Value> {
    let mut reader = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    let mut seen = Seen::default();
    let parsed = Node { path: &String::new, seen: &mut seen }
        .deserialize(&mut reader)
        .and_then(|value| reader.end().map(|()| value));
    problems.extend(seen.duplicates.into_iter().map(|path| {
        Problem::error(Code::DuplicateKey, format!("`{path}` is given twice"))
            .at(&path)
            .hint("keep only one of them")
    }));
    let report = |error: serde_json::Error| {
        let limit = match seen.values > MOST_VALUES {
            true => Some("holds over 4 million values"),
            false => error
                .to_string()
                .starts_with("recursion")
                .then_some("is nested over 127 levels deep"),
        };
        if let Some(limit) = limit {
            let problem = Problem::error(Code::TooLarge, format!("the JSON {limit}")).at(origin);
            return problems.push(problem.hint("check that it is the file you meant"));
        }
        let hint = match error.is_eof() {
            true => "it is empty or cut short: copy or build it again",
            false => "correct the syntax there; JSON has no comments or trailing commas",
        };
        let message = format!("not valid JSON: {error}");
        problems.push(Problem::error(Code::InvalidJson, message).at(origin).hint(hint));
    };
    parsed.map_err(report).ok()
}

#[derive(Default)]
struct Seen {
    duplicates: Vec<String>,
    values: u64,
}

struct Node<'a> {
    /// Lazy, because a vocabulary has a node for every token.
    path: &'a dyn Fn() -> String,
    seen: &'a mut Seen,
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<Value, D::Error> {
        self.seen.values += 1;
        if self.seen.values > MOST_VALUES {
            return Err(D::Error::custom("too many values"));
        }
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
        self.seen.values += VALUES_PER_LIST;
        loop {
            let path = || format!("{}[{}]", (self.path)(), items.len());
            match access.next_element_seed(Node { path: &path, seen: self.seen })? {
                Some(item) => items.push(item),
                None => {
                    items.shrink_to_fit();
                    return Ok(Value::Array(items));
                }
            }
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        self.seen.values += VALUES_PER_OBJECT;
        while let Some(key) = access.next_key::<String>()? {
            let path = || child_path(&(self.path)(), &key);
            let value = access.next_value_seed(Node { path: &path, seen: self.seen })?;
            if object.contains_key(&key) && self.seen.duplicates.len() < MOST_DUPLICATES_REPORTED {
                self.seen.duplicates.push(path());
            }
            object.insert(key, value);
        }
        Ok(Value::Object(object))
    }
}
