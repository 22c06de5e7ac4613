//! Reads a list of messages, in OpenAI's layout or ShareGPT's.

use recipec_plan::wording::brief;
use serde_json::{Map, Value};

use super::object::{Object, items, structure, text};
use super::tools::calls;
use super::{Reader, Result, fault, unsupported_medium};
use crate::conversation::{Picture, Role, Turn};

pub(super) const REASONING: [&str; 2] = ["reasoning_content", "thinking"];
const ROLE: [&str; 2] = ["role", "from"];
const INERT: [&str; 6] = ["id", "message_id", "timestamp", "created_at", "lang", "language"];
/// Each with the value that means "learn this".
const SWITCHES: [(&str, bool); 6] = [
    ("weight", true),
    ("loss_weight", true),
    ("loss", true),
    ("train", true),
    ("training", true),
    ("masked", false),
];

/// As JSON, a spreadsheet or Python spells it.
pub(super) fn truth(value: &Value) -> Option<bool> {
    match &*text(value.clone()).ok()?.trim().to_lowercase() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

/// Whether a field that may also be plain text holds messages.
pub(super) fn are_messages(value: &Value) -> bool {
    let has = |message: &Value, keys: &[&str]| keys.iter().any(|key| message.get(key).is_some());
    let has_role =
        |message: &Value| has(message, &ROLE) && has(message, &["content", "value", "tool_calls"]);
    match value {
        Value::String(text) if text.trim_start().starts_with('[') => {
            serde_json::from_str(text).is_ok_and(|list: Value| has_role(&list[0]))
        }
        other => has_role(other) || has_role(&other[0]),
    }
}

/// Parquet files written by `datasets` hold a list of objects as an object of lists.
fn transposed(value: Value) -> Result<Vec<Value>> {
    let Value::Object(columns) = &value else { return Ok(items(value)) };
    let Some(length) = ROLE.iter().find_map(|key| Some(columns.get(*key)?.as_array()?.len()))
    else {
        return Ok(vec![value]);
    };
    if !columns
        .values()
        .all(|list| list.is_null() || list.as_array().is_some_and(|list| list.len() == length))
    {
        return Err(fault(
            "the lists of roles and of texts differ in length",
            "give each message both",
        ));
    }
    let row = |at: usize| {
        Map::from_iter(columns.iter().map(|(key, list)| (key.clone(), list[at].clone()))).into()
    };
    Ok((0..length).map(row).collect())
}

pub(super) fn message_list(list: Value) -> Result<Vec<Value>> {
    transposed(structure(list, "the list of messages")?)
}

fn is_marked_to_learn(message: &mut Object) -> Result<Option<bool>> {
    let mut verdict = None;
    for (name, learns) in SWITCHES {
        let value = message.take(&[name]);
        if !value.is_null() {
            let odd = || {
                fault(
                    format!("a message's weight is neither 0 nor 1: `{name}` is {}", brief(&value)),
                    "use 0 or 1",
                )
            };
            verdict = Some(verdict.unwrap_or(true) && truth(&value).ok_or_else(odd)? == learns);
        }
    }
    Ok(verdict)
}

impl Reader<'_> {
    /// Adds them to `turns`, and the pictures that they name to `pictures`.
    pub(super) fn messages(
        &self,
        list: Value,
        turns: &mut Vec<Turn>,
        pictures: &mut Vec<Picture>,
    ) -> Result<()> {
        for message in message_list(list)? {
            let (turn, is_bare_call) = self.message(message, pictures)?;
            match turns.last_mut() {
                // A call in a message of its own belongs to the answer that it follows.
                Some(last)
                    if is_bare_call
                        && last.role == turn.role
                        && last.is_supervised == turn.is_supervised =>
                {
                    last.calls.extend(turn.calls)
                }
                _ => turns.push(turn),
            }
        }
        Ok(())
    }

    pub(super) fn message(
        &self,
        message: Value,
        pictures: &mut Vec<Picture>,
    ) -> Result<(Turn, bool)> {
        let ignored = &self.fields.ignore;
        let mut message = Object::of(message, "a message", ignored)?;
        let speaker = message.take(&ROLE);
        let (role, is_call) = match &*speaker.as_str().unwrap_or_default().trim().to_lowercase() {
            "system" | "developer" => (Role::System, false),
            "user" | "human" => (Role::User, false),
            "assistant" | "gpt" | "chatgpt" | "model" | "bot" => (Role::Assistant, false),
            "function_call" | "tool_call" => (Role::Assistant, true),
            "tool" | "observation" | "function" | "tool_response" | "ipython" => {
                (Role::Tool, false)
            }
            _ => {
                let message = format!("a message has an unknown role: {}", brief(&speaker));
                return Err(fault(message, "use system, user, assistant or tool"));
            }
        };
        let mut turn = Turn::of_text(role, "");
        match message.take(&["content", "value", "text"]) {
            content if is_call => turn.calls = calls(content, ignored)?,
            Value::Array(parts)
                if role != Role::Tool || parts.iter().all(|part| part["type"] == "text") =>
            {
                parts.into_iter().try_for_each(|part| self.part(part, &mut turn, pictures))?
            }
            result @ (Value::Array(_) | Value::Object(_)) if role == Role::Tool => {
                turn = Turn::of_text(role, &crate::conversation::template::dumps(&result))
            }
            content => turn = self.turn(role, &text(content)?),
        }
        turn.name = text(message.take(&["name"]))?;
        if role == Role::Tool {
            turn.call_id = text(message.take(&["tool_call_id"]))?;
        }
        if role == Role::Assistant {
            turn.calls.extend(calls(message.take(&["tool_calls", "function_call"]), ignored)?);
            // Files made for several templates give the same text under each name.
            let mut thoughts = Vec::new();
            for name in REASONING.into_iter().chain(["reasoning"]) {
                thoughts.extend(Some(text(message.take(&[name]))?).filter(|text| !text.is_empty()));
            }
            thoughts.dedup();
            turn.reasoning += &thoughts.join("\n");
        }
        match is_marked_to_learn(&mut message)? {
            Some(true) if role != Role::Assistant => {
                let hint = "only answers are learned; mark the other messages with 0 or false";
                return Err(fault("a message that is no answer is marked to be learned", hint));
            }
            marked => turn.is_supervised &= marked != Some(false),
        }
        message.finish("a message", &INERT)?;
        let is_bare_call = is_call && turn.reasoning.is_empty();
        Ok((turn, is_bare_call))
    }

    fn part(&self, part: Value, turn: &mut Turn, pictures: &mut Vec<Picture>) -> Result<()> {
        const WHAT: &str = "a message part";
        const TEXT: [&str; 3] = ["text", "value", "content"];
        if let Value::String(text) = part {
            turn.extend(self.turn(turn.role, &text).parts);
            return Ok(());
        }
        let mut part = Object::of(part, WHAT, &self.fields.ignore)?;
        let is_answer = turn.role == Role::Assistant;
        // A blank text between two pictures is still text.
        let spaces = part.blank_text(&TEXT);
        match &*text(part.take(&["type"]))? {
            "text" | "input_text" | "output_text" => {
                turn.extend(self.turn(turn.role, &(text(part.take(&TEXT))? + &spaces)).parts)
            }
            "image" | "image_url" | "input_image" => {
                let named = part.take(&["image", "image_url", "url", "path", "value", "content"]);
                pictures.extend((!named.is_null()).then(|| Picture::named(&named)).transpose()?);
                turn.extend([None]);
            }
            "reasoning" | "thinking" if is_answer => {
                turn.reasoning += &text(part.take(&["thinking", "text", "value"]))?
            }
            "tool_call" if is_answer => {
                turn.calls.extend(calls(part.take(&TEXT), &self.fields.ignore)?)
            }
            kind if kind.contains("video") || kind.contains("audio") => {
                return Err(unsupported_medium(kind));
            }
            kind => {
                return Err(fault(
                    format!("a message part is of an unknown type: `{kind}`"),
                    "use text and image parts",
                ));
            }
        }
        part.finish(WHAT, &["index", "detail", "cache_control", "signature"])
    }
}
