//! Tools and their calls, brought into the form that chat templates take.

use serde_json::{Map, Value, json};

use super::object::{Object, items, structure, text};
use super::{Result, fault};
use crate::conversation::Call;

/// Each as `{"type": "function", "function": {"name": …}}`.
pub(super) fn tools(value: Value) -> Result<Vec<Value>> {
    let tool = |tool: Value| match structure(tool, "a tool")? {
        tool if tool["function"]["name"].is_string() => Ok(tool),
        bare if bare["name"].is_string() => Ok(json!({ "type": "function", "function": bare })),
        _ => Err(fault("a tool has no name", "describe each tool as OpenAI's API does")),
    };
    items(structure(value, "`tools`")?).into_iter().map(tool).collect()
}

pub(super) fn calls(value: Value, ignored: &[String]) -> Result<Vec<Call>> {
    const WHAT: &str = "a tool call";
    let call = |value: Value| {
        let mut call = Object::of(value, WHAT, ignored)?;
        let id = text(call.take(&["id", "call_id"]))?;
        if let function @ Value::Object(_) = call.take(&["function"]) {
            std::mem::replace(&mut call, Object::of(function, WHAT, ignored)?)
                .finish(WHAT, &["type", "index"])?;
        }
        let name = text(call.take(&["name"]))?;
        let arguments =
            match structure(call.take(&["arguments", "parameters"]), "a call's `arguments`")? {
                Value::Object(arguments) => arguments,
                Value::Null => Map::new(),
                _ => {
                    return Err(fault(
                        "a call's `arguments` are not an object",
                        "give each argument its name",
                    ));
                }
            };
        call.finish(WHAT, &["type", "index"])?;
        match name.is_empty() {
            true => Err(fault("a tool call has no name", "give it a `name` and `arguments`")),
            false => Ok(Call { id, name, arguments }),
        }
    };
    items(structure(value, WHAT)?).into_iter().map(call).collect()
}
