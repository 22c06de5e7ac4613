//! Finds what a template has no place for, by rendering a conversation with a tracer in each part.

use std::collections::BTreeSet;

use recipec_plan::Problem;

use super::Chat;
use super::dialogue::{THINK, TRACER};
use crate::conversation::{Conversation, Role, fault};

/// A part of a conversation that must reach the model.
struct Traced {
    tracer: String,
    what: &'static str,
    /// `None` for what holds for all answers.
    turn: Option<usize>,
}

fn trace(conversation: &mut Conversation, with_questions: bool) -> Vec<Traced> {
    let mut all = Vec::new();
    let mut next = |what, turn| {
        let tracer = format!("{TRACER}{}x", all.len());
        all.push(Traced { tracer: tracer.clone(), what, turn });
        tracer
    };
    for tool in &mut conversation.tools {
        if let Some(serde_json::Value::String(name)) = tool.pointer_mut("/function/name") {
            *name += &next("tools", None);
        }
    }
    for (index, turn) in conversation.turns.iter_mut().enumerate() {
        let at = Some(index);
        turn.calls.iter_mut().for_each(|call| call.name += &next("a tool call", at));
        if turn.is_supervised && !turn.reasoning.is_empty() {
            turn.reasoning += &next("reasoning", at);
        }
        if turn.is_supervised && turn.text().contains(THINK[1]) {
            let mut text = turn.text();
            let marks =
                THINK.iter().flat_map(|mark| text.match_indices(mark)).map(|(place, _)| place);
            let marks = BTreeSet::from_iter(
                marks.filter(|&place| !["", THINK[0]].contains(&text[..place].trim())),
            );
            marks.into_iter().rev().for_each(|place| {
                text.insert_str(place, &next("reasoning, or the text around `<think>`", at))
            });
            turn.parts = vec![Some(text)];
        }
        let (what, at) = match turn.role {
            Role::System => ("a system message", at.filter(|_| index > 0)),
            Role::User if with_questions => ("a question", at),
            Role::Tool => ("a tool's result", at),
            Role::Assistant if turn.calls.is_empty() => ("an answer", at),
            Role::Assistant if turn.is_supervised && !turn.text().is_empty() => {
                ("text beside a tool call", at)
            }
            Role::User | Role::Assistant => continue,
        };
        if !turn.text().contains(THINK[1])
            && let Some(first) = turn.parts.iter_mut().flatten().next()
        {
            first.insert_str(0, &next(what, at));
        }
        turn.extend([Some(next(what, at))]);
    }
    all
}

impl Chat {
    /// Looks at the answers up to the turn at `last`.
    pub(in crate::conversation) fn refuse_omissions(
        &self,
        conversation: &Conversation,
        last: usize,
    ) -> Result<(), Problem> {
        let Some(serving) = &self.serving else { return Ok(()) };
        let mut conversation = conversation.up_to(last + 1);
        let traced = trace(&mut conversation, self.shows_questions);
        let mut dialogue = serving.dialogue(&self.template, conversation)?;
        let mut since = 0;
        for index in 0..=last {
            if !dialogue.turns[index].is_supervised {
                continue;
            }
            let prompt = dialogue.prompt(index)?;
            let answer = dialogue.answer(index, &prompt)?;
            let due = traced
                .iter()
                .filter(|part| part.turn.is_none_or(|turn| (since..=index).contains(&turn)));
            let mut lost =
                due.filter(|part| !prompt.contains(&part.tracer) && !answer.contains(&part.tracer));
            if let Some(Traced { what, .. }) = lost.next() {
                let hint = "use a model whose template has one, or take that out of the data; \
                            `data.fields.ignore` names fields to pass over";
                return Err(fault(format!("the chat template has no place for {what}"), hint));
            }
            since = index + 1;
        }
        Ok(())
    }
}
