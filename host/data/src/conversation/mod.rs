//! Conversations with pictures: reading them in any format, and turning them into samples.

mod chat;
pub(crate) mod energon;
mod fields;
mod index;
mod messages;
mod pictures;
mod scan;
mod set;
mod template;
mod webdataset;

use serde::{Deserialize, Serialize};

pub use self::chat::Chat;
pub use self::index::conversation_files;
pub(crate) use self::set::Conversations;

/// Marks a picture's place in a message.
const MARKER: &str = "<image>";

/// What every format is read into.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Conversation {
    /// The file and line, or the shard and key.
    place: String,
    turns: Vec<Turn>,
    pictures: Vec<Picture>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Turn {
    role: Role,
    /// Text, or `None` for the next picture.
    parts: Vec<Option<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    User,
    Assistant,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

impl Turn {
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
        Self { role, parts }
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
