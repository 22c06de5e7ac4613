//! For each answer, the prompt that a template gives at generation and the text that follows it.

use recipec_plan::Problem;

use super::control::ControlTokens;
use crate::conversation::template::{Messages, Template};
use crate::conversation::{Conversation, Role, Turn, fault};

type Result<T> = std::result::Result<T, Problem>;

/// Letters that no template writes, and that every way of quoting leaves as they are.
pub(super) const TRACER: &str = "qzxjq";
pub(super) const THINK: [&str; 2] = ["<think>", "</think>"];

/// How an answer ends.
#[derive(Clone, Default)]
pub(super) struct Ending {
    /// The text that ends an answer, where that is no control token.
    mark: Option<String>,
    /// What the template writes after the end, which is not the model's to write.
    trailer: String,
    /// Where the start of the next turn ends one: after an answer, and after a call.
    next_turn: [String; 2],
    /// Joins each answer's text if the template has no end at all. LLaVA-1.5's is such a one,
    /// although the model was trained with the token.
    pub added: String,
}

impl Ending {
    /// `None` if neither the template nor the tokenizer has an end.
    pub fn of(
        template: &Template,
        control: &ControlTokens,
        mark: Option<&str>,
        eos: Option<&str>,
    ) -> Option<Self> {
        let mut ending = Self { mark: mark.map(str::to_owned), ..Self::default() };
        let end_in = |tail: &str| match mark {
            Some(mark) => {
                tail.find(mark).filter(|&at| tail[..at].trim().is_empty()).map(|at| at + mark.len())
            }
            None => control.leading(tail),
        };
        let after = |conversation: &Conversation, count: usize, text: &str| {
            let whole = template.render(&template.messages(conversation), count, count > 2).ok()?;
            Some(whole.rsplit_once(text)?.1.to_owned())
        };
        let turns = [(Role::User, "Which?"), (Role::Assistant, TRACER), (Role::User, "Why?")];
        let plain =
            Conversation::from(turns.map(|(role, text)| Turn::of_text(role, text)).to_vec());
        let tail = after(&plain, 2, TRACER).unwrap_or_default();
        let opening = |next: String| {
            let next = next.strip_prefix(&tail).unwrap_or(&next);
            end_in(next).map(|end| next[..end].to_owned())
        };
        if let Some(end) = end_in(&tail) {
            ending.trailer = tail[end..].to_owned();
        } else if let Some(question) = after(&plain, 3, TRACER).and_then(opening) {
            let calling = Conversation::with_a_call();
            let call = template.render(&template.messages(&calling), 2, false).unwrap_or_default();
            ending.next_turn =
                [question, after(&calling, 3, &call).and_then(opening).unwrap_or_default()];
        } else {
            ending.added = mark.or(eos)?.to_owned();
            ending.trailer = tail;
        }
        Some(ending)
    }
}

pub(super) struct Dialogue<'a> {
    template: &'a Template,
    control: &'a ControlTokens,
    ending: &'a Ending,
    pub turns: Vec<Turn>,
    messages: Messages,
}

/// The length of what both start with, short of any word or tag in which they part.
fn shared_start(prompt: &str, whole: &str) -> usize {
    let same = prompt.bytes().zip(whole.bytes()).take_while(|(a, b)| a == b).count();
    let is_between_words = |&at: &usize| {
        let Some((before, after)) = prompt.split_at_checked(at) else { return false };
        before.ends_with(|c: char| c.is_whitespace() || ">]".contains(c))
            || after.chars().next().is_none_or(|c| c.is_whitespace() || "<[".contains(c))
    };
    (0..=same).rev().find(is_between_words).unwrap_or(0)
}

impl<'a> Dialogue<'a> {
    pub fn new(
        template: &'a Template,
        control: &'a ControlTokens,
        ending: &'a Ending,
        mut conversation: Conversation,
    ) -> Result<Self> {
        control.escape(&mut conversation)?;
        let answers = conversation.turns.iter_mut().filter(|turn| turn.role == Role::Assistant);
        for answer in answers.filter(|turn| turn.calls.is_empty() && !ending.added.is_empty()) {
            answer.parts = vec![Some(answer.text().trim_end().to_owned() + &ending.added)];
        }
        Ok(Self {
            template,
            control,
            ending,
            messages: template.messages(&conversation),
            turns: conversation.turns,
        })
    }

    /// What the model reads before the turn at `index`.
    pub fn prompt(&self, index: usize) -> Result<String> {
        self.template.render(&self.messages, index, true)
    }

    /// What the model is to write after `prompt`, with its end.
    pub fn answer(&mut self, index: usize, prompt: &str) -> Result<String> {
        let whole = self.template.render(&self.messages, index + 1, false)?;
        let mut answer = match whole.strip_prefix(prompt) {
            Some(answer) => answer.to_owned(),
            None => self.answer_after_other_prompt(index, prompt, &whole)?,
        };
        let Ending { mark, trailer, next_turn, .. } = self.ending;
        let is_ended = |text: &str| {
            mark.as_ref().map_or_else(|| self.control.ends(text), |mark| text.ends_with(mark))
        };
        if let Some(ended) = answer.strip_suffix(trailer).filter(|text| is_ended(text)) {
            answer.truncate(ended.len());
        }
        answer += &next_turn[usize::from(!self.turns[index].calls.is_empty())];
        match is_ended(&answer) {
            true => Ok(answer),
            false => Err(fault(
                "the template gives an answer no end",
                "choose another with `--set template=v1`",
            )),
        }
    }

    /// The template writes an answered conversation otherwise than its prompt: it moves the system
    /// message, drops earlier reasoning, or opens `<think>` in the prompt alone.
    fn answer_after_other_prompt(
        &mut self,
        index: usize,
        prompt: &str,
        whole: &str,
    ) -> Result<String> {
        let mut traced = self.turns[index - 1].clone();
        let tracer = format!("{TRACER}{TRACER}");
        traced.extend([Some(tracer.clone())]);
        let own =
            std::mem::replace(&mut self.messages.turns[index - 1], self.template.message(&traced));
        let texts = [self.prompt(index), self.template.render(&self.messages, index + 1, false)];
        self.messages.turns[index - 1] = own;

        let [asked, answered] =
            texts.map(|text| Some(text.ok()?.rsplit_once(&tracer)?.1.to_owned()));
        let answer = asked
            .zip(answered)
            .map(|(asked, answered)| answered[shared_start(&asked, &answered)..].to_owned());
        let answer = answer.filter(|answer| whole.ends_with(answer)).ok_or_else(|| {
            fault(
                "the template's prompt does not lead to its answer",
                "choose another with `--set template=v1`",
            )
        })?;
        // Such a template cuts reasoning from every answer, although its prompt asks for some.
        let text = self.turns[index].text();
        let is_cut = prompt.trim_end().ends_with(THINK[0]) && !answer.contains(THINK[1]);
        Ok(match text.rsplit_once(THINK[1]).filter(|_| is_cut) {
            Some((thought, _)) => {
                [thought.trim_start().trim_start_matches(THINK[0]).trim_start(), THINK[1], &answer]
                    .concat()
            }
            None => answer,
        })
    }
}
