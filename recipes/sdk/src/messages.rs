//! Reading and writing the JSON that passes to and from the host.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Code, Problem, Result};

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the exchanged types have only string keys")
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        Problem::error(Code::InvalidValue, format!("cannot read the host's message: {error}"))
            .into()
    })
}
