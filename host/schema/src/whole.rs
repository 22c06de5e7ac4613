//! Most types of a model keep the fields that they do not know. Where one cannot, a guest refuses
//! the model, and never narrows it.

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

pub(crate) fn deserialize<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned + Serialize,
{
    let too_old =
        |cause| Error::custom(format!("{cause}; rebuild this component with a newer SDK"));
    let given = Value::deserialize(deserializer)?;
    let read = T::deserialize(&given).map_err(|error| too_old(error.to_string()))?;
    match lost(&given, &serde_json::to_value(&read).map_err(Error::custom)?) {
        Some(field) => Err(too_old(format!("the model's `{field}` is unknown"))),
        None => Ok(read),
    }
}

fn lost(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => fields.iter().find_map(|(key, value)| match kept.get(key) {
            Some(kept) => lost(value, kept).map(|inner| format!("{key}.{inner}")),
            None => (!value.is_null()).then(|| key.clone()),
        }),
        Value::Array(items) => (0..).zip(items).find_map(|(place, item)| lost(item, &kept[place])),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::exchange::Handles;

    fn as_a_recipe_reads(decoder: &Value) -> serde_json::Result<Value> {
        let handles: Handles = serde_json::from_value(json!({ "model": { "decoder": decoder } }))?;
        Ok(json!(handles.model.unwrap().decoder))
    }

    fn decoder() -> Value {
        let norm = json!({ "kind": "norm", "norm": { "kind": "rms", "eps": 0.1 } });
        let layer = json!([
            { "name": "a", "inputs": ["input"], "op": norm, "colour": "red" },
            { "name": "b", "inputs": ["a"], "op": { "kind": "convolution", "taps": 4 } },
            { "name": "c", "inputs": ["b"], "op": { "kind": "linear", "outputs": 8, "clamp": 7 } },
        ]);
        let graph = json!({ "kinds": { "layer": layer }, "order": ["layer"], "streams": 4 });
        json!({
            "vocab_size": 10,
            "positions": { "kind": "rope", "base": 10.0 },
            "blocks": { "layers": 1, "width": 8, "graph": graph, "depth": 2 },
            "logit_cap": 30,
        })
    }

    #[test]
    fn the_fields_and_operations_of_a_later_release_are_handed_on() {
        let given = decoder();
        let kept = as_a_recipe_reads(&given).unwrap();
        let layer = |decoder: &Value| decoder["blocks"]["graph"]["kinds"]["layer"].clone();
        assert_eq!(layer(&kept)[2], layer(&given)[2]);
        assert_eq!(kept["logit_cap"], 30);
    }

    #[test]
    fn one_that_cannot_be_kept_is_refused_by_name() {
        let mut given = decoder();
        given["positions"]["sections"] = json!([1, 2]);
        let refusal = as_a_recipe_reads(&given).unwrap_err().to_string();
        assert!(refusal.contains("`decoder.positions.sections`"), "{refusal}");
    }
}
