//! What a conversation must be like, whatever its layout was.

use recipec_plan::{Code, Problem};

use super::{Result, fault};
use crate::conversation::{Conversation, Picture, Role, Turn, blind, picture_count};

/// About a million tokens.
const MAX_TEXT_BYTES: usize = 4 << 20;

pub(super) fn caption(caption: &str, pictures: &[Picture], keys: &str) -> Result<()> {
    if pictures.is_empty() {
        let hint = format!("the record has {keys}; name one with `--set data.fields.image=NAME`");
        return Err(fault("a caption has no picture", hint));
    }
    if caption.trim().is_empty() {
        return Err(fault("a caption is empty", "write one"));
    }
    Ok(())
}

fn is_empty(turn: &Turn) -> bool {
    turn.calls.is_empty()
        && turn.parts.iter().all(|part| part.as_ref().is_some_and(|text| text.trim().is_empty()))
}

pub(in crate::conversation) fn check_size_and_markers(
    turns: &[Turn],
    pictures: usize,
) -> Result<()> {
    let texts = turns.iter().flat_map(|turn| turn.parts.iter().flatten().chain([&turn.reasoning]));
    if texts.map(String::len).sum::<usize>() > MAX_TEXT_BYTES {
        let message = format!("the conversation has over {} MiB of text", MAX_TEXT_BYTES >> 20);
        return Err(Problem::error(Code::TooLarge, message).hint("divide it into several"));
    }
    let marked = picture_count(turns);
    if marked != pictures {
        let message =
            format!("`<image>` markers and pictures differ in number: {marked} and {pictures}");
        return Err(fault(message, "write one `<image>` for each picture"));
    }
    if turns.iter().any(|turn| turn.role != Role::User && turn.parts.contains(&None)) {
        return Err(fault(
            "a picture is outside the user's messages",
            "move its `<image>` into a question",
        ));
    }
    Ok(())
}

/// Also takes off what follows the last supervised answer, which nothing would be learned from.
pub(super) fn finish(
    conversation: &mut Conversation,
    sees: bool,
    unread: &mut Vec<String>,
) -> Result<()> {
    let Conversation { turns, pictures, .. } = conversation;
    if !sees && picture_count(turns) + pictures.len() > 0 {
        return Err(blind());
    }
    check_size_and_markers(turns, pictures.len())?;

    turns.retain(|turn| turn.role != Role::System || !is_empty(turn));
    // No prompt leads to a greeting that opens a conversation.
    for greeting in turns.iter_mut().take_while(|turn| turn.role != Role::User) {
        unread.extend(
            std::mem::take(&mut greeting.is_supervised)
                .then(|| "answers before any question, but as context".to_owned()),
        );
    }
    let Some(last) = turns.iter().rposition(|turn| turn.is_supervised) else {
        return Err(
            match turns
                .iter()
                .skip_while(|turn| turn.role != Role::User)
                .any(|turn| turn.role == Role::Assistant)
            {
                true => fault(
                    "no answer is marked to be learned",
                    "give one a weight of 1, or remove the record",
                ),
                false => fault(
                    "the conversation has no answer",
                    "give it a user's and an assistant's message",
                ),
            },
        );
    };
    unread.extend((last + 1 < turns.len()).then(|| "messages after the last answer".to_owned()));
    turns.truncate(last + 1);
    pictures.truncate(picture_count(turns));
    match turns.iter().find(|turn| turn.role != Role::Tool && is_empty(turn)).map(|turn| turn.role)
    {
        Some(Role::User) => Err(fault("a question is empty", "write one, or remove the record")),
        Some(_) => Err(fault("an answer is empty", "write one, or remove the record")),
        None => Ok(()),
    }
}

/// Takes off the last answer, which the model is to give itself.
pub(super) fn finish_question(conversation: &mut Conversation, sees: bool) -> Result<()> {
    while conversation.turns.pop_if(|turn| turn.role == Role::Assistant).is_some() {}
    if conversation.turns.iter().all(|turn| turn.role != Role::User) {
        return Err(fault("the conversation has no question", "give it a user's message"));
    }
    conversation.turns.push(Turn::stand_in());
    finish(conversation, sees, &mut Vec::new()).map(|()| _ = conversation.turns.pop())
}
