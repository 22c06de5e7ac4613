//! The samples of a conversation whose answers are judged.

use recipec_plan::Problem;
use recipec_plan::schema::{Preference, PreferenceLoss};

use super::{Chat, Encoded, TOO_LONG, endless, only};
use crate::conversation::{Conversation, Judgement, equal_answers, fault};
use crate::picture::Tiling;
use crate::{Completion, Sample, TextCodec, Verdict};

pub(in crate::conversation) struct Side {
    pub encoded: Encoded,
    is_desirable: bool,
    /// For each supervised token.
    is_answer: Vec<bool>,
}

fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Its prompt, if that is to be continued without the template.
fn plain_prompt<'a>(
    codec: &TextCodec,
    judgement: &'a Judgement,
    settings: Preference,
) -> Option<&'a str> {
    let prompt = judgement.plain_prompt.as_deref()?;
    let tokens = &codec.spec().added_tokens;
    let is_templated =
        tokens.iter().any(|token| token.special && prompt.starts_with(&token.content));
    (settings.plain_prompts || judgement.is_implicit || is_templated).then_some(prompt)
}

/// As TRL reads plain text: an answer begins where its tokens part from the prompt's.
fn continuations(
    codec: &TextCodec,
    prompt: &str,
    sides: &[Conversation],
) -> Result<Vec<Encoded>, Problem> {
    let end = codec.spec().special.eos.ok_or_else(endless)?;
    let encode = |text: &str| {
        let mut ids = codec.encode(text).map_err(only)?;
        ids.splice(..0, codec.leading_id().filter(|start| ids.first() != Some(start)));
        Ok::<_, Problem>(ids)
    };
    let asked = encode(prompt)?;
    let mut all = Vec::new();
    for side in sides {
        let mut ids = encode(&(prompt.to_owned() + &side.turns[1].text()))?;
        ids.extend(Some(end).filter(|end| ids.last() != Some(end)));
        all.push(ids);
    }
    let start = all.iter().map(|ids| common_length(ids, &asked)).min().unwrap_or(0);
    let encoded = |ids: Vec<u32>| {
        let supervised = (0..ids.len()).map(|place| place >= start).collect();
        Encoded { ids, supervised, turn: 1, pictures: 0, is_truncated: false, lost: 0 }
    };
    Ok(all.into_iter().map(encoded).collect())
}

impl Chat {
    /// `None` unless it is for preference training.
    pub(in crate::conversation) fn loss(&self) -> Option<PreferenceLoss> {
        self.preference.map(|settings| settings.loss)
    }

    pub(in crate::conversation) fn is_paired(&self) -> bool {
        self.loss().is_some_and(PreferenceLoss::is_paired)
    }

    /// Its own, and the rejected one of a pair. `None` if it is not judged.
    pub(in crate::conversation) fn sides(
        &self,
        codec: &TextCodec,
        conversation: &Conversation,
        tilings: &[Tiling],
    ) -> Result<Option<Vec<Side>>, Problem> {
        let Some((judgement, settings)) = conversation.judgement.as_ref().zip(self.preference)
        else {
            return Ok(None);
        };
        let sides = conversation.sides();
        let uncut = match plain_prompt(codec, judgement, settings) {
            Some(prompt) => continuations(codec, prompt, &sides)?,
            None => sides
                .iter()
                .map(|side| self.in_template(codec, side, tilings))
                .collect::<Result<_, _>>()?,
        };
        let all = uncut
            .into_iter()
            .map(|side| self.cut(codec, side, tilings))
            .collect::<Result<Vec<_>, _>>()?;
        match &all[..] {
            [a, b] if a.ids == b.ids && (a.is_truncated || b.is_truncated) => {
                let message = format!("{}: `data.seq_len` is {}", TOO_LONG[2], self.seq_len);
                return Err(fault(message, "raise the length with `--set seq_len=N`"));
            }
            [a, b] if a.ids == b.ids => return Err(equal_answers()),
            _ => {}
        }

        let side = |(number, encoded)| {
            let is_desirable = number == 0 && judgement.is_desirable;
            self.side(
                codec,
                encoded,
                is_desirable,
                is_desirable && settings.loss == PreferenceLoss::Orpo,
            )
        };
        Ok(Some(all.into_iter().enumerate().map(side).collect()))
    }

    fn in_template(
        &self,
        codec: &TextCodec,
        side: &Conversation,
        tilings: &[Tiling],
    ) -> Result<Encoded, Problem> {
        self.refuse_omissions(side, side.turns.len() - 1)?;
        let mut samples = self.uncut_samples(codec, side, tilings)?;
        samples.pop().filter(|_| samples.is_empty()).ok_or_else(|| {
            fault(
                "the template makes several samples of the answers that are judged",
                "end both sides with the first answer in which they differ",
            )
        })
    }

    fn side(
        &self,
        codec: &TextCodec,
        mut encoded: Encoded,
        is_desirable: bool,
        learns_prompt: bool,
    ) -> Side {
        let image_id = self.image_id(codec);
        let mut is_answer = Vec::new();
        for (&id, is_supervised) in encoded.ids.iter().zip(&mut encoded.supervised).skip(1) {
            if *is_supervised || (learns_prompt && Some(id) != image_id && id < self.head_rows) {
                is_answer.push(std::mem::replace(is_supervised, true));
            }
        }
        Side { encoded, is_desirable, is_answer }
    }

    /// The sample of its first or its second side.
    pub(in crate::conversation) fn judged_sample(
        &self,
        codec: &TextCodec,
        conversation: &Conversation,
        files: &[(String, Vec<u8>)],
        (completion, is_second): (Completion, bool),
    ) -> Result<Sample, Problem> {
        let (pictures, tilings) = self.decode(files)?;
        let sides = self.sides(codec, conversation, &tilings)?;
        let side = sides.into_iter().flatten().nth(is_second.into());
        let Side { encoded, is_desirable, is_answer } =
            side.ok_or_else(|| only(Default::default()))?;
        let verdict = Some(Verdict { completion, is_desirable, is_answer });
        Ok(Sample { verdict, ..self.sample_of(codec, encoded, pictures, &tilings) })
    }

    /// The prompt of one sample, with the answer of the other.
    pub(in crate::conversation) fn mismatched(
        &self,
        mut prompt: Sample,
        answer: &Sample,
    ) -> Sample {
        let start = |sample: &Sample| sample.labels.iter().position(Option::is_some).unwrap_or(0);
        let (own, other) = (start(&prompt), start(answer));
        prompt.tokens.splice(own + 1.., answer.tokens[other + 1..].iter().copied());
        prompt.labels.splice(own.., answer.labels[other..].iter().copied());
        prompt.tokens.truncate(self.seq_len);
        prompt.labels.truncate(self.seq_len);
        let is_answer = vec![true; prompt.supervised()];
        Sample { verdict: prompt.verdict.map(|verdict| Verdict { is_answer, ..verdict }), ..prompt }
    }
}
