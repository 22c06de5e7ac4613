//! JSON Schemas from Rust types.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

/// The schema of `T` in the form that [`super::check`] takes: no references, no unknown keys.
pub fn schema_of<T: JsonSchema>() -> Value {
    let close = |schema: &mut Schema| {
        let is_object = schema.get("type").is_some_and(|name| name == "object");
        if is_object && schema.get("additionalProperties").is_none() {
            schema.insert("additionalProperties".to_owned(), false.into());
        }
    };
    SchemaSettings::draft2020_12()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(close))
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}
