//! Conversations with pictures: reading them in any format, and turning them into samples.

mod chat;
pub mod energon;
mod first_rules;
mod index;
mod indexing;
mod pictures;
mod prompts;
mod record;
mod scan;
mod set;
mod template;
mod webdataset;

use recipec_plan::wording::brief;
use recipec_plan::{Code, Problem};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::chat::{Before, Chat};
pub use self::prompts::{Prompt, Prompts};
pub(crate) use self::set::Conversations;
pub(crate) use self::webdataset::is_shard;

/// Marks a picture's place in a message.
const MARKER: &str = "<image>";

/// What every format is read into.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Conversation {
    /// The file and line, or the shard and key.
    place: String,
    /// The record's own, which goes with its answers.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    id: Value,
    turns: Vec<Turn>,
    pictures: Vec<Picture>,
    tools: Vec<Value>,
    /// For the template.
    variables: Map<String, Value>,
    /// Of its supervised answers, in preference data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    judgement: Option<Judgement>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Judgement {
    is_desirable: bool,
    /// In a pair, all turns of the worse conversation.
    rejected: Option<Vec<Turn>>,
    /// The prompt as it was written, if it and the answers were plain text.
    plain_prompt: Option<String>,
    /// Whether that is just what two texts start with, and so no question.
    is_implicit: bool,
}

/// An empty string is an absent one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Turn {
    role: Role,
    /// Text, or `None` for the next picture.
    parts: Vec<Option<String>>,
    is_supervised: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    calls: Vec<Call>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    /// Of the call that a tool's result answers.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    call_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Call {
    id: String,
    name: String,
    arguments: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Picture {
    /// In the folder of pictures.
    File(String),
    /// In a tar file of the source.
    Member {
        shard: String,
        offset: u64,
        len: u64,
    },
    Base64(String),
}

fn fault(message: impl Into<String>, hint: impl Into<String>) -> Problem {
    Problem::error(Code::BadSample, message).hint(hint)
}

fn equal_answers() -> Problem {
    fault("the chosen and the rejected answer are equal", "remove the record")
}

fn blind() -> Problem {
    fault("there is a picture, and the model has no image encoder", "use the `llava` recipe")
}

impl From<Vec<Turn>> for Conversation {
    fn from(turns: Vec<Turn>) -> Self {
        Self { turns, ..Self::default() }
    }
}

impl Conversation {
    /// Its first `count` turns.
    fn up_to(&self, count: usize) -> Self {
        let turns = self.turns[..count].to_vec();
        let pictures = self.pictures.iter().take(picture_count(&turns)).cloned().collect();
        Self {
            place: self.place.clone(),
            id: self.id.clone(),
            turns,
            pictures,
            tools: self.tools.clone(),
            variables: self.variables.clone(),
            judgement: None,
        }
    }

    fn last_question(&self) -> String {
        self.turns.iter().rfind(|turn| turn.role == Role::User).map(Turn::text).unwrap_or_default()
    }

    /// Itself, and the rejected one if it is a pair.
    fn sides(&self) -> Vec<Self> {
        let own = self.up_to(self.turns.len());
        let rejected = self.judgement.as_ref().and_then(|judgement| judgement.rejected.clone());
        let rejected = rejected.map(|turns| Self { turns, ..own.clone() });
        [own].into_iter().chain(rejected).collect()
    }

    /// A question, a call and its result, to try a template with.
    fn with_a_call() -> Self {
        // Mistral's templates want an id of nine letters.
        let (id, name) = ("abcdefghi".to_owned(), "look".to_owned());
        let call =
            Call { id: id.clone(), name, arguments: Map::from_iter([("at".into(), "it".into())]) };
        let calling = Turn { calls: vec![call], ..Turn::of_text(Role::Assistant, "") };
        let result = Turn { call_id: id, ..Turn::of_text(Role::Tool, "Seen") };
        vec![Turn::of_text(Role::User, "Which?"), calling, result].into()
    }
}

impl Picture {
    /// By a file's name, a data URL, or an object that has one.
    fn named(value: &Value) -> Result<Self, Problem> {
        let inner = ["bytes", "url", "path"].iter().map(|key| &value[key]).find(|it| !it.is_null());
        let name = inner.unwrap_or(value).as_str();
        let name = name.ok_or_else(|| {
            fault(format!("a picture has no name: {}", brief(value)), "name its file")
        })?;
        Ok(match name.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
            Some((_, encoded)) => Self::Base64(encoded.to_owned()),
            None => Self::File(name.strip_prefix("file://").unwrap_or(name).replace('\\', "/")),
        })
    }
}

impl Turn {
    fn of_text(role: Role, text: &str) -> Self {
        Self {
            role,
            parts: vec![Some(text.to_owned())],
            is_supervised: role == Role::Assistant,
            reasoning: String::new(),
            calls: Vec::new(),
            name: String::new(),
            call_id: String::new(),
        }
    }

    /// For an answer that is still to come.
    fn stand_in() -> Self {
        Self::of_text(Role::Assistant, "This one")
    }

    /// Text joins the text before it.
    fn extend(&mut self, parts: impl IntoIterator<Item = Option<String>>) {
        for part in parts {
            match (self.parts.last_mut(), part) {
                (Some(Some(last)), Some(text)) => *last += &text,
                (Some(last @ Some(_)), None) if last.as_deref() == Some("") => *last = None,
                (_, part) => self.parts.push(part),
            }
        }
    }

    /// Each marker becomes a picture, and takes the line end after it, or else the one before.
    fn new(role: Role, text: &str) -> Self {
        let mut parts = Vec::new();
        let mut rest = text;
        while let Some((mut before, after)) = rest.split_once(MARKER) {
            rest = after.strip_prefix('\n').unwrap_or(after);
            if rest.len() == after.len() {
                before = before.strip_suffix('\n').unwrap_or(before);
            }
            parts.extend([Some(before.to_owned()), None]);
        }
        parts.push(Some(rest.to_owned()));
        if parts.len() > 1 {
            parts.retain(|part| part.as_deref() != Some(""));
        }
        Self { parts, ..Self::of_text(role, "") }
    }

    fn text(&self) -> String {
        self.parts.iter().flatten().map(String::as_str).collect()
    }
}

fn picture_count(turns: &[Turn]) -> usize {
    turns.iter().flat_map(|turn| &turn.parts).filter(|part| part.is_none()).count()
}

/// Where no picture is marked, they all go before the first question.
fn mark_pictures(turns: &mut [Turn], pictures: usize) {
    if picture_count(turns) == 0
        && let Some(question) = turns.iter_mut().find(|turn| turn.role == Role::User)
    {
        question.parts.splice(..0, vec![None; pictures]);
    }
}
