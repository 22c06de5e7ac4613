//! A conversation's samples, in which each answer follows the prompt that it has at generation.

use recipec_plan::Problem;

use super::control::{ControlTokens, Encoder, unescaped};
use super::dialogue::{Dialogue, Ending};
use super::{Chat, Encoded, only};
use crate::TextCodec;
use crate::conversation::template::Template;
use crate::conversation::{Conversation, picture_count};
use crate::picture::Tiling;

pub(super) struct Serving {
    pub control: ControlTokens,
    pub ending: Ending,
}

impl Serving {
    pub fn dialogue<'a>(
        &'a self,
        template: &'a Template,
        conversation: Conversation,
    ) -> Result<Dialogue<'a>, Problem> {
        Dialogue::new(template, &self.control, &self.ending, conversation)
    }
}

impl Chat {
    /// One sample for as long as each prompt extends the last answer, and then another. It ends
    /// with the first prompt that is too long.
    pub(super) fn served_samples(
        &self,
        serving: &Serving,
        codec: &TextCodec,
        conversation: &Conversation,
        tilings: &[Tiling],
    ) -> Result<Vec<Encoded>, Problem> {
        let mut dialogue = serving.dialogue(&self.template, conversation.clone())?;
        let mut encoder = Encoder::new(codec, &serving.control);
        let turns = &conversation.turns;
        let mut samples = Vec::<Encoded>::new();
        for turn in (0..turns.len()).filter(|&turn| turns[turn].is_supervised) {
            let prompt = dialogue.prompt(turn)?;
            let pictures = picture_count(&turns[..turn]);
            let expanded = self.expand_pictures(&prompt, &tilings[..pictures])?;
            let mut ids = encoder.encode(&expanded)?;
            self.check_picture_tokens(codec, &expanded, ids.iter().copied())?;
            if let Some(last) = samples.last_mut().filter(|_| ids.len() > self.seq_len) {
                for later in &turns[last.turn + 1..] {
                    last.lost +=
                        codec.encode(&(later.text() + &later.reasoning)).map_err(only)?.len();
                }
                last.is_truncated = true;
                break;
            }

            let answer = dialogue.answer(turn, &prompt)?;
            let asked = ids.len();
            match encoder.encode(&(expanded + &answer))? {
                whole if whole.starts_with(&ids) => ids = whole,
                // The prompt's last token is given, so nothing can merge with it.
                _ => ids.extend(encoder.continuation(&answer)?),
            }
            let earlier = samples.pop_if(|last| ids[..asked].starts_with(&last.ids));
            let mut supervised = earlier.map_or(Vec::new(), |earlier| earlier.supervised);
            supervised.resize(asked, false);
            supervised.resize(ids.len(), true);
            samples.push(Encoded { ids, supervised, turn, pictures, is_truncated: false, lost: 0 });
        }
        Ok(samples)
    }

    pub(super) fn served_prompt(
        &self,
        serving: &Serving,
        codec: &TextCodec,
        asked: Conversation,
        tilings: &[Tiling],
    ) -> Result<Vec<u32>, Problem> {
        let count = asked.turns.len();
        let prompt = serving.dialogue(&self.template, asked)?.prompt(count)?;
        Encoder::new(codec, &serving.control).encode(&self.expand_pictures(&prompt, tilings)?)
    }

    /// What a right answer at `turn` reads like, without its end.
    pub(in crate::conversation) fn expected(
        &self,
        codec: &TextCodec,
        conversation: &Conversation,
        turn: usize,
    ) -> Result<String, Problem> {
        let own = &conversation.turns[turn];
        let is_plain = own.calls.is_empty() && own.reasoning.is_empty();
        let Some(serving) = self.serving.as_ref().filter(|_| !is_plain) else {
            return Ok(own.text().trim().to_owned());
        };
        let mut dialogue = serving.dialogue(&self.template, conversation.up_to(turn + 1))?;
        let answer = dialogue.answer(turn, &dialogue.prompt(turn)?)?;
        let mut ends = codec
            .spec()
            .added_tokens
            .iter()
            .filter_map(|token| answer.strip_suffix(&token.content));
        Ok(unescaped(ends.next().unwrap_or(&answer).trim()))
    }
}
