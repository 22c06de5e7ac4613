//! Reads `config.json`. Each key is read, known to be inert, or refused.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use recipec_sdk::schema::Activation;
use recipec_sdk::{Code, Problem, Problems, Result};
use serde_json::Value;

use crate::inert::is_inert;

/// The first name of each is the one that is exported.
const ACTIVATIONS: [(&str, Activation); 12] = [
    ("gelu", Activation::Gelu),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("quick_gelu", Activation::QuickGelu),
    ("relu", Activation::Relu),
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("relu2", Activation::Relu2),
    ("sigmoid", Activation::Sigmoid),
    ("tanh", Activation::Tanh),
    ("linear", Activation::Identity),
];

pub fn activation_named(name: &str) -> Option<Activation> {
    ACTIVATIONS.iter().find(|(known, _)| *known == name).map(|(_, kind)| *kind)
}

pub fn activation_name(activation: Activation) -> Option<&'static str> {
    ACTIVATIONS.iter().find(|(_, known)| *known == activation).map(|(name, _)| *name)
}

/// One object of the file. A null or absent key has the default that the caller gives, which is
/// the one in transformers' class.
pub struct Config<'a> {
    value: &'a Value,
    place: String,
    account: Rc<RefCell<Account<'a>>>,
}

#[derive(Default)]
struct Account<'a> {
    /// Each object that has been opened, by its place.
    sections: Vec<(String, &'a Value)>,
    /// The places of the keys that have been dealt with.
    known: BTreeSet<String>,
    problems: Problems,
}

impl<'a> Config<'a> {
    pub fn new(value: &'a Value, input: &str) -> Self {
        Self { value, place: format!("{input}: config.json: "), account: Rc::default() }.opened()
    }

    pub fn section(&self, key: &str) -> Self {
        self.read(key, "an object", Value::as_object);
        let place = format!("{}{key}.", self.place);
        Self { value: &self.value[key], place, account: self.account.clone() }.opened()
    }

    /// With `usual` in place of a section that is null or absent.
    pub fn section_or(&self, key: &str, usual: &'a Value) -> Self {
        let section = self.section(key);
        if self.has(key) { section } else { Self { value: usual, ..section } }
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.value.as_object().into_iter().flatten().map(|(key, _)| &**key)
    }

    fn opened(self) -> Self {
        self.account.borrow_mut().sections.push((self.place.clone(), self.value));
        // transformers 4 removed these heads on loading.
        self.require("pruned_heads", serde_json::Map::new());
        self
    }

    /// For keys, parted by spaces, that change nothing in this place.
    pub fn ignore(&self, keys: &str) {
        let places = keys.split(' ').map(|key| format!("{}{key}", self.place));
        self.account.borrow_mut().known.extend(places);
    }

    /// `None` if the key is absent, which for some keys differs from null.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.ignore(key);
        self.value.get(key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| !value.is_null())
    }

    /// The key to read, of two names for one setting. In transformers the alias wins.
    pub fn either<'k>(&self, key: &'k str, alias: &'k str) -> &'k str {
        self.ignore(key);
        if self.has(alias) { alias } else { key }
    }

    pub fn refuse(&self, key: &str, hint: &str) {
        self.ignore(key);
        let problem = unsupported(&self.place, key, &self.value[key]).hint(hint);
        self.account.borrow_mut().problems.push(problem);
    }

    /// Refuses an option that changes the mathematics, unless it has its usual value.
    pub fn require(&self, key: &str, usual: impl Into<Value>) {
        let (value, usual) = (&self.value[key], usual.into());
        if self.has(key)
            && *value != usual
            && value.as_f64().is_none_or(|number| Some(number) != usual.as_f64())
        {
            self.refuse(key, &format!("only {usual} is implemented"));
        }
    }

    pub fn read<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Option<T> {
        let converted = convert(&self.value[key]);
        if self.has(key) && converted.is_none() {
            self.refuse(key, &format!("it must be {expected}"));
        }
        converted
    }

    pub fn optional_size(&self, key: &str) -> Option<usize> {
        let size = |value: &Value| value.as_u64().filter(|size| (1..=1 << 24).contains(size));
        self.read(key, "a whole number from 1 to 16777216", size).map(|size| size as usize)
    }

    /// For a key whose null means "none", and whose absence means `default`.
    pub fn nullable_size(&self, key: &str, default: Option<usize>) -> Option<usize> {
        self.get(key).map_or(default, |_| self.optional_size(key))
    }

    pub fn size(&self, key: &str, default: usize) -> usize {
        self.optional_size(key).unwrap_or(default)
    }

    /// For heads, their widths and the like, whose products must fit a guest's 32 bits. It may be 0.
    pub fn count(&self, key: &str, default: usize) -> usize {
        let count = |value: &Value| value.as_u64().filter(|count| *count <= 1 << 14);
        self.read(key, "a whole number up to 16384", count).map_or(default, |count| count as usize)
    }

    pub fn list<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Option<Vec<T>> {
        self.read(key, expected, |list| list.as_array()?.iter().map(&convert).collect())
    }

    /// For a list of layers' numbers: whether it holds one.
    pub fn layer_set(&self, key: &str) -> Option<impl Fn(usize) -> bool + use<>> {
        let layers = self.list(key, "a list of layers", Value::as_u64)?;
        Some(move |layer: usize| layers.contains(&(layer as u64)))
    }

    pub fn optional_number(&self, key: &str) -> Option<f64> {
        self.read(key, "a number", Value::as_f64)
    }

    /// For a key whose null means "none", and whose absence means `default`.
    pub fn nullable_number(&self, key: &str, default: f64) -> Option<f64> {
        self.get(key).map_or(Some(default), |_| self.optional_number(key))
    }

    pub fn number(&self, key: &str, default: f64) -> f64 {
        self.optional_number(key).unwrap_or(default)
    }

    pub fn flag(&self, key: &str, default: bool) -> bool {
        self.read(key, "true or false", Value::as_bool).unwrap_or(default)
    }

    pub fn text(&self, key: &str, default: &'a str) -> &'a str {
        self.read(key, "a string", Value::as_str).unwrap_or(default)
    }

    pub fn activation(&self, key: &str, default: Activation) -> Activation {
        let known = |value: &Value| activation_named(value.as_str()?);
        let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
        self.read(key, &format!("one of {names}"), known).unwrap_or(default)
    }

    /// Refuses the keys that nothing has read. After another fault, that would be no news.
    pub fn finish(&self) -> Result<()> {
        let Account { sections, known, problems } = &mut *self.account.borrow_mut();
        problems.stop_on_error()?;
        let hint = "recipec does not know this key; if it changes nothing in transformers, remove it from a copy of the model";
        for (place, section) in sections {
            for (key, value) in section.as_object().into_iter().flatten() {
                if !value.is_null() && !is_inert(key) && !known.contains(&format!("{place}{key}")) {
                    problems.push(unsupported(place, key, value).hint(hint));
                }
            }
        }
        problems.stop_on_error()
    }
}

fn unsupported(place: &str, key: &str, value: &Value) -> Problem {
    Problem::error(Code::UnsupportedModel, format!("`{key}` = {value} is not supported"))
        .at(format!("{place}{key}"))
}
