//! Reads a YAML file of settings, and finds the line of a key in it.

use std::fmt;
use std::path::{Path, PathBuf};

use recipec_data::text;
use recipec_plan::{Code, Problem, Result};
use recipec_store::files;
use recipec_store::inputs::not_found;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_yaml_ng::{Mapping, Value};

const MOST_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct YamlFile {
    pub path: PathBuf,
    pub text: String,
}

impl YamlFile {
    pub fn read(path: &Path) -> Result<(Self, Mapping)> {
        if !path.exists() {
            return Err(not_found(path, "check the path").into());
        }
        let text = text::decode(&files::read_limited(path, MOST_BYTES)?).ok_or_else(|| {
            let problem = Problem::error(Code::BadEncoding, "this is not UTF-8").at(path.display());
            problem.hint("save it as UTF-8")
        })?;
        let parsed = serde_yaml_ng::from_str(&text)
            .and_then(|mut all: Value| all.apply_merge().map(|()| all));
        let (line, message) = match parsed {
            Ok(Value::Mapping(keys)) => return Ok((Self { path: path.to_owned(), text }, keys)),
            Ok(_) => (1, "this holds no keys".to_owned()),
            Err(error) => {
                (error.location().map_or(1, |it| it.line()), format!("not valid YAML: {error}"))
            }
        };
        let hint = "write `key: value` once on each line, indent with spaces, and quote text that has `: ` or starts with a sign";
        let problem = Problem::error(Code::InvalidValue, message).hint(hint);
        Err(problem.at(format!("{}:{line}", path.display())).into())
    }

    /// Counted from 1. The file may write the dotted `key` nested, dotted or both.
    pub fn line_of(&self, key: &str) -> Option<usize> {
        // The parser tells a place only with an error, so the search fails at its key.
        let error =
            Search(key).deserialize(serde_yaml_ng::Deserializer::from_str(&self.text)).err()?;
        error.location().map(|place| place.line())
    }

    /// The file, with the line of `key` if it has one.
    pub fn place_of(&self, key: &str) -> String {
        self.path.display().to_string()
            + &self.line_of(key).map_or(String::new(), |line| format!(":{line}"))
    }
}

struct Search<'a>(&'a str);

/// Gives what is still to be found below a key.
struct Step<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("keys")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(rest) = map.next_key_seed(Step(self.0))? {
            match rest {
                Some(rest) => map.next_value_seed(Search(rest))?,
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

impl<'de, 'a> DeserializeSeed<'de> for Step<'a> {
    type Value = Option<&'a str>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<'a> Visitor<'_> for Step<'a> {
    type Value = Option<&'a str>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a key")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<Self::Value, E> {
        match self.0.strip_prefix(key) {
            Some("") => Err(E::custom("found")),
            rest => Ok(rest.and_then(|rest| rest.strip_prefix('.'))),
        }
    }
}
