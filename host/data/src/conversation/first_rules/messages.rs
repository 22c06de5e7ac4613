//! Reads a JSON record: LLaVA's and ShareGPT's `conversations`, OpenAI's `messages`, an
//! instruction with its response, or a picture with a caption or with questions and answers.

use recipec_plan::Problem;
use recipec_plan::schema::Fields;
use recipec_plan::wording::{brief, listed};
use serde_json::Value;

use super::fields::lookup;
use crate::conversation::record::check_size_and_markers;
use crate::conversation::{Conversation, Picture, Role, Turn, fault, mark_pictures, picture_count};

type Result<T> = std::result::Result<T, Problem>;

fn first<'a>(object: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().map(|key| &object[key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

/// A list as it is, nothing as no items, and anything else as one.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

fn text(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        other => Err(fault(
            format!("a message is not text: {}", brief(other)),
            "give each message a string",
        )),
    }
}

/// `embedded` are the pictures that came with the record, in a WebDataset sample.
pub(in crate::conversation) fn read(
    record: &Value,
    embedded: Vec<Picture>,
    fields: &Fields,
    caption_prompt: &str,
) -> Result<Conversation> {
    let field =
        |chosen: &Option<String>, usual: &str| lookup(record, chosen.as_deref().unwrap_or(usual));
    let mut pictures = embedded;
    let is_embedded = !pictures.is_empty();
    if !is_embedded {
        let named = items(field(&fields.image, "image,images")).iter().filter(|name| *name != "");
        pictures = named.map(Picture::named).collect::<Result<_>>()?;
    }
    let messages = lookup(record, "conversations,messages,json[conversations],json[messages]");
    let messages =
        if messages.is_null() && record["json"].is_array() { &record["json"] } else { messages };
    let is_mapped = fields.caption.is_some() || fields.context.is_some();
    let caption = field(&fields.caption, "caption,captions,txt,json[caption]");
    let questions = field(&fields.context, "question,context,json[question]");
    let keys = || listed(record.as_object().into_iter().flat_map(|record| record.keys()));

    let mut turns = Vec::new();
    if !messages.is_null() && !is_mapped {
        let system = lookup(record, "system,json[system]").as_str().filter(|text| !text.is_empty());
        turns.extend(system.map(|text| Turn::new(Role::System, text)));
        let mut inline = Vec::new();
        for message in items(messages) {
            turns.push(turn(message, &mut inline)?);
        }
        if !inline.is_empty() && !is_embedded {
            pictures = inline;
        }
    } else if let Some(exchange) = instruction(record).filter(|_| !is_mapped) {
        turns = exchange?;
    } else if !questions.is_null() && fields.caption.is_none() {
        if !is_mapped && record.get("question").is_some() && record.get("context").is_some() {
            return Err(fault(
                "the record has both a `question` and a `context`",
                "choose one with `--set data.fields.context=NAME`",
            ));
        }
        turns = exchanges(
            items(questions),
            items(field(&fields.answers, "answers,answer,json[answer]")),
        )?;
    } else if let [caption, ..] = items(caption) {
        let caption = text(caption)?;
        if pictures.is_empty() {
            return Err(fault(
                "a caption has no picture",
                format!("the record has {}; name one with `--set data.fields.image=NAME`", keys()),
            ));
        }
        if caption.trim().is_empty() {
            return Err(fault("a caption is empty", "write one"));
        }
        turns =
            vec![Turn::new(Role::User, caption_prompt), Turn::new(Role::Assistant, caption.trim())];
    } else {
        let hint = format!(
            "it has {}; name its question and answer with `data.fields.context` and `data.fields.answers`, or a picture's caption with `data.fields.caption`",
            keys()
        );
        return Err(fault(
            "the record has no `conversations`, `messages`, instruction, caption or question",
            hint,
        ));
    }
    if is_embedded || messages.is_null() || is_mapped {
        mark_pictures(&mut turns, pictures.len());
    }
    finish(turns, pictures)
}

/// Alpaca's and Dolly's columns, a prompt with its completion, or an input with its output.
fn instruction(record: &Value) -> Option<Result<Vec<Turn>>> {
    let task = first(record, &["instruction", "prompt"]);
    if task.is_null() && (record["input"].is_null() || record["output"].is_null()) {
        return None;
    }
    let read = || {
        let optional = |keys| {
            Some(first(record, keys))
                .filter(|value| !value.is_null())
                .map_or(Ok(String::new()), text)
        };
        let system = optional(&["system"])?;
        let material = optional(&["input", "context"])?;
        let response = optional(&["output", "response", "completion"])?;
        if response.trim().is_empty() {
            return Err(fault(
                "an instruction has no response",
                "give it an `output`, `response` or `completion`",
            ));
        }
        let mut turns =
            Vec::from_iter((!system.trim().is_empty()).then(|| Turn::new(Role::System, &system)));
        for earlier in items(&record["history"]) {
            turns.extend(exchanges(items(&earlier[0]), items(&earlier[1]))?);
        }
        let parts = [optional(&["instruction", "prompt"])?, material];
        let question =
            Vec::from_iter(parts.iter().map(|part| part.trim()).filter(|part| !part.is_empty()))
                .join("\n\n");
        turns.extend([Turn::new(Role::User, &question), Turn::new(Role::Assistant, &response)]);
        Ok(turns)
    };
    Some(read())
}

/// Several answers to one question are alternatives, of which the first is taken.
fn exchanges(questions: &[Value], answers: &[Value]) -> Result<Vec<Turn>> {
    if questions.len() > 1 && questions.len() != answers.len() {
        let message = format!(
            "questions and answers differ in number: {} and {}",
            questions.len(),
            answers.len()
        );
        return Err(fault(message, "give each question one answer"));
    }
    let pairs = questions.iter().zip(answers);
    let turns =
        pairs.flat_map(|(question, answer)| [(Role::User, question), (Role::Assistant, answer)]);
    turns.map(|(role, value)| Ok(Turn::new(role, &text(value)?))).collect()
}

fn turn(message: &Value, pictures: &mut Vec<Picture>) -> Result<Turn> {
    let speaker = first(message, &["role", "from"]);
    let role = match &*speaker.as_str().unwrap_or_default().trim().to_lowercase() {
        "system" | "developer" => Role::System,
        "user" | "human" => Role::User,
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" => Role::Assistant,
        _ => {
            return Err(fault(
                format!("a message has an unknown role: {}", brief(speaker)),
                "use system, user or assistant",
            ));
        }
    };
    let content = first(message, &["content", "value"]);
    let Some(typed) = content.as_array() else { return Ok(Turn::new(role, &text(content)?)) };
    let mut parts = Vec::new();
    for part in typed {
        match part["type"].as_str() {
            Some("text") => parts.extend(Turn::new(role, &text(&part["text"])?).parts),
            Some("image" | "image_url") => {
                let named = first(part, &["image", "image_url", "url", "path"]);
                pictures.extend((!named.is_null()).then(|| Picture::named(named)).transpose()?);
                parts.push(None);
            }
            _ => {
                return Err(fault(
                    format!("a message part is of an unknown type: {}", brief(part)),
                    "use text and image parts",
                ));
            }
        }
    }
    Ok(Turn { parts, ..Turn::of_text(role, "") })
}

/// Drops what cannot be learned from: an answer before any question, as LLaVA does, and
/// questions after the last answer.
fn finish(mut turns: Vec<Turn>, mut pictures: Vec<Picture>) -> Result<Conversation> {
    check_size_and_markers(&turns, pictures.len())?;
    let opening = turns.iter().take_while(|turn| turn.role == Role::System).count();
    if turns.get(opening).is_some_and(|turn| turn.role == Role::Assistant) {
        turns.remove(opening);
    }
    let Some(last) = turns.iter().rposition(|turn| turn.role == Role::Assistant) else {
        return Err(fault(
            "the conversation has no answer",
            "give it a user's and an assistant's message",
        ));
    };
    turns.truncate(last + 1);
    pictures.truncate(picture_count(&turns));
    Ok(Conversation { turns, pictures, ..Conversation::default() })
}
