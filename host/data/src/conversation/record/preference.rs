//! Reads a record whose answers are judged: a pair, or one answer with a label.

use recipec_plan::Problem;
use recipec_plan::schema::PreferenceLoss;
use recipec_plan::wording::brief;
use serde_json::{Value, json};

use super::message::{are_messages, message_list, truth};
use super::object::{Object, is_blank};
use super::{CHOSEN, MESSAGES, QUESTION, REJECTED, RESPONSE, Read, Reader, Result, TASK};
use crate::conversation::{Judgement, Picture, Role, Turn, equal_answers, fault, picture_count};

const LABEL: [&str; 2] = ["label", "kto_tag"];

/// `places` are those that the user named.
fn take(record: &mut Object, places: Option<&String>, usual: &[&str]) -> Value {
    match places {
        Some(places) => record.take_at(places),
        None => record.take(usual),
    }
}

fn plain_text(value: &Value) -> Option<&str> {
    value.as_str().filter(|_| !are_messages(value))
}

fn as_messages(answer: Value) -> Result<Vec<Value>> {
    match are_messages(&answer) {
        true => message_list(answer),
        false => Ok(vec![json!({ "role": "assistant", "content": answer })]),
    }
}

fn lacks(side: &str) -> Problem {
    fault(
        format!("a pair lacks one side: it has no {side} answer"),
        "give it both, or remove the record",
    )
}

/// What both start with, short of the space before they part, as TRL divides them.
fn shared_start<'a>(chosen: &'a str, rejected: &str) -> &'a str {
    let same = chosen.chars().zip(rejected.chars()).take_while(|(a, b)| a == b);
    let start = &chosen[..same.map(|(letter, _)| letter.len_utf8()).sum()];
    start.strip_suffix(' ').unwrap_or(start)
}

impl Reader<'_> {
    pub(super) fn judged(
        &self,
        mut record: Object,
        embedded: Vec<Picture>,
        loss: PreferenceLoss,
    ) -> Result<Read> {
        // OpenAI's layout has the messages and the tools there.
        record.flatten("input", &self.fields.ignore);
        let (keys, names_chosen) = (record.keys(), record.mentions(&CHOSEN));
        let chosen = take(&mut record, self.fields.answers.as_ref(), &CHOSEN);
        let rejected = take(&mut record, self.fields.rejected.as_ref(), &REJECTED);
        if !is_blank(&rejected) {
            let chosen = if names_chosen || !is_blank(&chosen) {
                chosen
            } else {
                self.own_answer(&mut record, &rejected)?
            };
            return self.pair(record, embedded, [chosen, rejected]);
        }

        let label = take(&mut record, self.fields.label.as_ref(), &LABEL);
        match (label.is_null(), loss.is_paired()) {
            (true, _) if names_chosen || !is_blank(&chosen) => Err(lacks("rejected")),
            (true, _) => Err(fault(
                "the record has neither a `chosen` and a `rejected` answer, nor a `label`",
                format!(
                    "it has {keys}; name them with `data.fields.answers`, `data.fields.rejected` and `data.fields.label`, or learn plain answers with `finetune`"
                ),
            )),
            (false, true) => Err(fault(
                "the record has a label, and this loss needs a pair",
                "use `--set loss=kto`",
            )),
            (false, false) => self.labelled(record, embedded, chosen, &label),
        }
    }

    fn role_of(&self, message: Option<&Value>) -> Option<Role> {
        Some(self.message(message?.clone(), &mut Vec::new()).ok()?.0.role)
    }

    /// Whether it holds its prompt too.
    fn is_whole(&self, side: &[Value]) -> bool {
        self.role_of(side.first()).is_some_and(|role| role != Role::Assistant)
    }

    /// The answer that the record has as a plain conversation, in the form of the `other`.
    fn own_answer(&self, record: &mut Object, other: &Value) -> Result<Value> {
        if record.find(&RESPONSE).is_some() {
            return Ok(record.take(&RESPONSE));
        }
        let mut messages = message_list(record.take(&MESSAGES))?;
        if self.is_whole(&as_messages(other.clone())?) {
            return Ok(messages.into());
        }
        let ends_in_answer = self.role_of(messages.last()) == Some(Role::Assistant);
        let answer = messages.pop_if(|_| ends_in_answer);
        record.put("messages", messages.into());
        Ok(answer.unwrap_or_default())
    }

    fn labelled(
        &self,
        mut record: Object,
        embedded: Vec<Picture>,
        answer: Value,
        label: &Value,
    ) -> Result<Read> {
        let odd = || {
            fault(
                format!("a label is neither true nor false: {}", brief(label)),
                "use true or 1 for a good answer, and false or 0 for a bad one",
            )
        };
        let is_desirable = truth(label).ok_or_else(odd)?;
        let answer =
            if is_blank(&answer) { self.own_answer(&mut record, &Value::Null)? } else { answer };
        if is_blank(&answer) {
            return Err(fault(
                "a label has no answer",
                "give the record a `completion`, or end its messages with an answer",
            ));
        }
        let prompt = plain_text(record.get(&["prompt"]))
            .filter(|_| plain_text(&answer).is_some())
            .map(str::to_owned);
        let read = self.conversation(record, embedded, Some(as_messages(answer)?.into()))?;
        judge(
            read,
            Judgement { is_desirable, rejected: None, plain_prompt: prompt, is_implicit: false },
        )
    }

    fn pair(
        &self,
        mut record: Object,
        embedded: Vec<Picture>,
        mut sides: [Value; 2],
    ) -> Result<Read> {
        if is_blank(&sides[0]) {
            return Err(lacks("chosen"));
        }
        if sides[0] == sides[1] {
            return Err(equal_answers());
        }
        let are_plain = sides.iter().all(|side| plain_text(side).is_some());
        let prompts = [&MESSAGES[..], &TASK, &QUESTION, &["input", "context"]].concat();
        let is_implicit = are_plain && !record.mentions(&prompts) && self.fields.context.is_none();
        if is_implicit {
            split_off_prompt(&mut record, &mut sides)?;
        }
        let plain_prompt =
            plain_text(record.get(&["prompt"])).filter(|_| are_plain).map(str::to_owned);

        let [chosen, rejected] = sides.map(as_messages);
        let ((mut chosen, unread), (rejected, more)) =
            self.both(record, embedded, [chosen?, rejected?])?;
        let mut turns = rejected.turns;
        mark_shared_turns(&mut chosen.turns, &mut turns)?;
        if chosen.pictures != rejected.pictures {
            return Err(other_prompts());
        }
        let more = Vec::from_iter(more.into_iter().filter(|name| !unread.contains(name)));
        let judgement =
            Judgement { is_desirable: true, rejected: Some(turns), plain_prompt, is_implicit };
        judge((chosen, [unread, more].concat()), judgement)
    }

    fn both(
        &self,
        mut record: Object,
        embedded: Vec<Picture>,
        [chosen, rejected]: [Vec<Value>; 2],
    ) -> Result<(Read, Read)> {
        let is_whole = self.is_whole(&chosen);
        if is_whole != self.is_whole(&rejected) {
            return Err(other_prompts());
        }
        let mut messages = message_list(record.take(&MESSAGES))?;
        let mut unread = Vec::new();
        if is_whole {
            // Such records often repeat the prompt, and the chosen conversation.
            let repeated = record.get(&["prompt"]).clone();
            if are_messages(&repeated) && !chosen.starts_with(&message_list(repeated)?) {
                return Err(other_prompts());
            }
            unread.extend((!chosen.starts_with(&messages)).then(|| "messages".to_owned()));
        } else if messages.ends_with(&chosen) {
            messages.truncate(messages.len() - chosen.len());
        }

        let read = |side: Vec<Value>| {
            let mut record = record.clone();
            let (messages, answer) =
                if is_whole { (side, None) } else { (messages.clone(), Some(side.into())) };
            record.put("messages", messages.into());
            self.conversation(record, embedded.clone(), answer)
        };
        let (conversation, own) = read(chosen)?;
        Ok(((conversation, [own, unread].concat()), read(rejected)?))
    }
}

fn other_prompts() -> Problem {
    fault(
        "the sides of a pair have different prompts",
        "let both answer the same messages and pictures",
    )
}

/// Moves what two plain texts start with into the record's `prompt`.
fn split_off_prompt(record: &mut Object, sides: &mut [Value; 2]) -> Result<()> {
    let [chosen, rejected] =
        sides.each_ref().map(|side| side.as_str().unwrap_or_default().to_owned());
    let prompt = shared_start(&chosen, &rejected);
    if prompt.trim().is_empty() {
        let hint =
            format!("it also has {}; name the prompt with `data.fields.context`", record.keys());
        return Err(fault("a pair has no prompt, and its texts do not start alike", hint));
    }
    // Two answers may well begin with the same words.
    if record
        .clone()
        .rest()
        .any(|name| record.get(&[&name]).is_string() && !name.eq_ignore_ascii_case("id"))
        && !prompt.contains('\n')
    {
        let hint = format!(
            "it also has {}; name the prompt with `data.fields.context`, or if the texts do hold it, put the others in `data.fields.ignore`",
            record.keys()
        );
        return Err(fault("a pair has no `prompt`, and another of its fields may be that", hint));
    }
    record.put("prompt", prompt.into());
    *sides = [&chosen, &rejected].map(|text| text[prompt.len()..].into());
    Ok(())
}

/// Only the answers from where they part are judged.
fn mark_shared_turns(chosen: &mut [Turn], rejected: &mut [Turn]) -> Result<()> {
    let shared = chosen.iter().zip(&*rejected).take_while(|(a, b)| a == b).count();
    match [chosen.get(shared), rejected.get(shared)].map(|turn| turn.map(|turn| turn.role)) {
        [Some(Role::Assistant), Some(Role::Assistant)] => {}
        [None, None] => return Err(equal_answers()),
        [None, _] => return Err(lacks("chosen")),
        [_, None] => return Err(lacks("rejected")),
        _ => return Err(other_prompts()),
    }
    chosen[..shared]
        .iter_mut()
        .chain(&mut rejected[..shared])
        .for_each(|turn| turn.is_supervised = false);
    Ok(())
}

fn judge((mut conversation, unread): Read, mut judgement: Judgement) -> Result<Read> {
    for turns in [&conversation.turns].into_iter().chain(&judgement.rejected) {
        let first = turns.iter().position(|turn| turn.is_supervised).unwrap_or(0);
        if picture_count(&turns[first..]) > 0 {
            return Err(fault(
                "a picture follows the first answer that is judged",
                "move it into the prompt",
            ));
        }
    }
    let is_bare = conversation.turns.len() == 2
        && conversation.pictures.is_empty()
        && conversation.tools.is_empty();
    judgement
        .plain_prompt
        .take_if(|prompt| !is_bare || prompt.trim() != conversation.turns[0].text());
    if judgement.is_implicit && judgement.plain_prompt.is_none() {
        return Err(fault(
            "two plain texts have no place for pictures, tools or a system message",
            "give the record a `prompt`",
        ));
    }
    conversation.judgement = Some(judgement);
    Ok((conversation, unread))
}
