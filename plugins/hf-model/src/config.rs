//! Reads `config.json`, and gathers every option that cannot be honoured.

use std::cell::RefCell;
use std::rc::Rc;

use recipec_sdk::schema::Activation;
use recipec_sdk::{Code, Problem, Problems, Result};
use serde_json::Value;

/// The first name of each is the one that is exported.
const ACTIVATIONS: [(&str, Activation); 8] = [
    ("gelu", Activation::Gelu),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("quick_gelu", Activation::QuickGelu),
    ("relu", Activation::Relu),
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
];

pub fn activation_name(activation: Activation) -> Option<&'static str> {
    ACTIVATIONS.iter().find(|(_, known)| *known == activation).map(|(name, _)| *name)
}

/// One object of the file. A null or absent key has the default that the caller gives, which is
/// the one in transformers' class.
pub struct Config<'a> {
    value: &'a Value,
    place: String,
    problems: Rc<RefCell<Problems>>,
}

impl<'a> Config<'a> {
    pub fn new(value: &'a Value, input: &str) -> Self {
        Self { value, place: format!("{input}: config.json: "), problems: Rc::default() }
    }

    pub fn section(&self, key: &str) -> Self {
        Self {
            value: &self.value[key],
            place: format!("{}{key}.", self.place),
            problems: self.problems.clone(),
        }
    }

    /// `None` if the key is absent, which for some keys differs from null.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.value.get(key)
    }

    pub fn has(&self, key: &str) -> bool {
        !self.value[key].is_null()
    }

    pub fn refuse(&self, key: &str, hint: &str) {
        let message = format!("`{key}` = {} is not supported", self.value[key]);
        let problem =
            Problem::error(Code::UnsupportedModel, message).at(format!("{}{key}", self.place));
        self.problems.borrow_mut().push(problem.hint(hint));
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
        if converted.is_none() && self.has(key) {
            self.refuse(key, &format!("it must be {expected}"));
        }
        converted
    }

    pub fn optional_size(&self, key: &str) -> Option<usize> {
        let size = |value: &Value| value.as_u64().filter(|size| (1..=1 << 24).contains(size));
        self.read(key, "a whole number from 1 to 16777216", size).map(|size| size as usize)
    }

    pub fn size(&self, key: &str, default: usize) -> usize {
        self.optional_size(key).unwrap_or(default)
    }

    pub fn number(&self, key: &str, default: f64) -> f64 {
        self.read(key, "a number", Value::as_f64).unwrap_or(default)
    }

    pub fn flag(&self, key: &str, default: bool) -> bool {
        self.read(key, "true or false", Value::as_bool).unwrap_or(default)
    }

    pub fn text(&self, key: &str, default: &'a str) -> &'a str {
        self.read(key, "a string", Value::as_str).unwrap_or(default)
    }

    pub fn activation(&self, key: &str, default: Activation) -> Activation {
        let known = |value: &Value| {
            ACTIVATIONS.iter().find(|(name, _)| value == name).map(|(_, kind)| *kind)
        };
        self.read(key, "gelu, gelu_new, gelu_pytorch_tanh, quick_gelu, relu or silu", known)
            .unwrap_or(default)
    }

    pub fn finish(&self) -> Result<()> {
        self.problems.borrow_mut().stop_on_error()
    }
}
