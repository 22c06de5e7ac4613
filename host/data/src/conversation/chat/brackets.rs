//! For plans without `data.rules`: a conversation is rendered whole, and its answers are found in it.

use std::ops::Range;

use recipec_plan::Problem;

use super::{Chat, Encoded, only, probe};
use crate::TextCodec;
use crate::conversation::{Role, Turn, fault};
use crate::picture::Tiling;

/// Private-use characters that bracket each answer while the template is rendered. That finds
/// the answers in any template, wherever else their words occur.
const OPEN: char = '\u{f8f0}';
const CLOSE: char = '\u{f8f1}';

#[derive(Default)]
pub(super) struct Brackets {
    /// Written after each answer, if the template itself puts no special token there.
    pub added_end: Option<String>,
    /// White space that the template puts before an answer and not in a prompt. The model must
    /// learn to write it.
    lead: String,
}

impl Chat {
    pub(super) fn set_brackets(
        &mut self,
        codec: &TextCodec,
        eos: Option<String>,
    ) -> Result<(), Problem> {
        let probe = probe().turns;
        let asked = self.render(&probe[..1], true);
        let (whole, answers) = self.render_with_answers(&probe, &[], false)?;
        let lead =
            answers.first().and_then(|answer| whole[..answer.start].strip_prefix(&asked.ok()?));
        self.brackets.lead =
            lead.filter(|lead| lead.trim().is_empty()).unwrap_or_default().to_owned();
        let last = self.bracketed_sample(codec, &probe, &[])?.last_supervised();
        if self.reader.end_of_turn.is_none() && !last.is_some_and(|id| codec.is_special(id)) {
            self.brackets.added_end = Some(eos.ok_or_else(super::endless)?);
        }
        Ok(())
    }

    pub(super) fn bracketed_prompt(
        &self,
        codec: &TextCodec,
        turns: &[Turn],
        tilings: &[Tiling],
    ) -> Result<Vec<u32>, Problem> {
        let (text, _) = self.render_with_answers(turns, tilings, true)?;
        let mut ids = codec.encode(&text).map_err(only)?;
        if let Some(bos) = codec.leading_id().filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The whole text, and where each answer lies in it.
    fn render_with_answers(
        &self,
        turns: &[Turn],
        tilings: &[Tiling],
        add_generation_prompt: bool,
    ) -> Result<(String, Vec<Range<usize>>), Problem> {
        let bracket = |turn: &Turn| {
            let text = turn.text();
            // White space stays outside, where a template can trim it.
            let (indent, answer) = text.split_at(text.len() - text.trim_start().len());
            let (answer, trail) = answer.split_at(answer.trim_end().len());
            match turn.role {
                Role::Assistant => {
                    Turn::of_text(turn.role, &format!("{indent}{OPEN}{answer}{CLOSE}{trail}"))
                }
                _ => turn.clone(),
            }
        };
        let bracketed =
            self.render(&turns.iter().map(bracket).collect::<Vec<_>>(), add_generation_prompt)?;
        let count = turns.iter().filter(|turn| turn.role == Role::Assistant).count();
        let has_all =
            [OPEN, CLOSE].iter().all(|&bracket| bracketed.matches(bracket).count() == count);
        if !has_all
            || bracketed.replace([OPEN, CLOSE], "") != self.render(turns, add_generation_prompt)?
        {
            return Err(fault(
                "the template rewrites an answer, so its tokens cannot be found",
                "choose another template",
            ));
        }
        let mut text = String::new();
        let mut answers = Vec::new();
        let mut start = None;
        for character in self.expand_pictures(&bracketed, tilings)?.chars() {
            match character {
                OPEN => start = Some(text.len()),
                CLOSE => {
                    answers.extend(start.take().map(|start| start..text.len()));
                    text.extend(self.brackets.added_end.as_deref());
                }
                _ => text.push(character),
            }
        }
        Ok((text, answers))
    }

    pub(super) fn bracketed_sample(
        &self,
        codec: &TextCodec,
        turns: &[Turn],
        tilings: &[Tiling],
    ) -> Result<Encoded, Problem> {
        let (text, answers) = self.render_with_answers(turns, tilings, false)?;
        let mut tokens = codec.encode_with_spans(&text).map_err(only)?;
        self.check_picture_tokens(codec, &text, tokens.iter().map(|token| token.0))?;
        if let Some(bos) =
            codec.leading_id().filter(|&bos| tokens.first().is_none_or(|(id, _)| *id != bos))
        {
            tokens.insert(0, (bos, 0..0));
        }
        let mut supervised = vec![false; tokens.len()];
        for Range { start, mut end } in answers {
            let start = text[..start].strip_suffix(&self.brackets.lead).map_or(start, str::len);
            if let Some(mark) =
                self.reader.end_of_turn.as_deref().filter(|mark| text[end..].starts_with(mark))
            {
                end += mark.len();
            }
            let first = tokens.partition_point(|(_, span)| span.end <= start);
            let mut after = tokens.partition_point(|(_, span)| span.start < end).max(first);
            if self.reader.end_of_turn.is_none() {
                let is_blank = |(_, span): &&(u32, Range<usize>)| {
                    text.get(span.clone()).is_some_and(|text| text.trim().is_empty())
                };
                let next = after + tokens[after..].iter().take_while(is_blank).count();
                after = if tokens.get(next).is_some_and(|(id, _)| codec.is_special(*id)) {
                    next + 1
                } else {
                    after
                };
            }
            supervised[first..after].fill(true);
        }
        Ok(Encoded {
            ids: tokens.into_iter().map(|(id, _)| id).collect(),
            supervised,
            turn: turns.len() - 1,
            pictures: tilings.len(),
            is_truncated: false,
            lost: 0,
        })
    }
}
