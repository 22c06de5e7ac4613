//! Energon's notation for a place in a record: `jpg,png` or `json[0][value]`.

use serde_json::Value;

/// The value at the first of the comma-separated places that exists, or null.
pub(super) fn lookup<'a>(record: &'a Value, places: &str) -> &'a Value {
    let descend = |value: &'a Value, key: &str| {
        let key = key.trim_end_matches(']');
        match key.parse::<usize>() {
            Ok(index) if value.is_array() => &value[index],
            _ => &value[key],
        }
    };
    let mut found = places.split(',').map(|place| place.trim().split('[').fold(record, descend));
    found.find(|value| !value.is_null()).unwrap_or(&Value::Null)
}
