//! From a conversation to ids, labels and tiles.

mod asking;
mod brackets;
mod control;
mod dialogue;
mod export;
mod judged;
mod omissions;
mod pictures;
mod served;

use image::RgbImage;
use recipec_plan::schema::{Conversations, ImageProcessor, Preference};
use recipec_plan::{Code, PictureLayout, Plan, Problem, Problems, Result};

pub use self::asking::Before;
use self::brackets::Brackets;
use self::control::ControlTokens;
use self::dialogue::Ending;
use self::served::Serving;
use super::template::Template;
use super::{Conversation, Role, Turn, fault};
use crate::picture::Tiling;
use crate::{Sample, TextCodec};

/// The faults of a prompt that is longer than `seq_len`.
pub(super) const TOO_LONG: [&str; 3] = [
    "the end of a sample cuts through a picture",
    "a sample ends before its answer begins",
    "a pair ends before its answers differ",
];

pub struct Chat {
    reader: Conversations,
    source: String,
    template: Template,
    /// `plain` leaves them out on purpose.
    shows_questions: bool,
    /// Absent for a plan without `data.rules`, which has `brackets` instead.
    serving: Option<Serving>,
    brackets: Brackets,
    processor: Option<ImageProcessor>,
    layout: Option<PictureLayout>,
    seq_len: usize,
    /// Higher ids can be read, and not predicted.
    head_rows: u32,
    preference: Option<Preference>,
}

/// A sample's ids, and which of them are supervised.
pub(super) struct Encoded {
    pub ids: Vec<u32>,
    supervised: Vec<bool>,
    /// The place of its last answer in the conversation.
    pub turn: usize,
    /// How many of the conversation's pictures it has.
    pub pictures: usize,
    /// Whether some of an answer is lost.
    pub is_truncated: bool,
    lost: usize,
}

impl Encoded {
    /// The tokens that the model reads, those that it is to predict, and those that are cut off.
    pub fn lengths(&self) -> [u32; 3] {
        let labels = &self.supervised[1..];
        [labels.len(), labels.iter().filter(|&&supervised| supervised).count(), self.lost]
            .map(|count| count as u32)
    }

    fn last_supervised(&self) -> Option<u32> {
        self.supervised.iter().rposition(|&supervised| supervised).map(|index| self.ids[index])
    }
}

fn probe() -> Conversation {
    vec![Turn::new(Role::User, "Which?"), Turn::new(Role::Assistant, "This one")].into()
}

fn endless() -> Problem {
    Problem::error(Code::BadTemplate, "neither the chat template nor the tokenizer ends an answer")
}

fn only(problems: Problems) -> Problem {
    problems
        .into_iter()
        .next()
        .unwrap_or_else(|| Problem::error(Code::Internal, "a failure without a cause"))
}

impl Chat {
    /// `None` for a plan that does not read conversations.
    pub fn of(plan: &Plan, codec: &TextCodec) -> Result<Option<Self>> {
        let Some(reader) = plan.data.reader.conversations().cloned() else { return Ok(None) };
        let source =
            reader.template.as_ref().or(codec.spec().chat_template.as_ref()).cloned().ok_or_else(
                || {
                    let problem =
                        Problem::error(Code::BadTemplate, "the tokenizer has no chat template");
                    problem.at("data.reader.template").hint("choose one with `--set template=v1`")
                },
            )?;
        let processor = plan.processor()?.cloned();
        let image_token = processor.as_ref().map(|processor| processor.prompt.marker());
        let has_first_rules = plan.data.has_first_rules();
        let template =
            Template::new(&source, codec.special_tokens(), image_token, has_first_rules)?;
        let mut chat = Self {
            reader,
            source,
            template,
            shows_questions: true,
            serving: None,
            brackets: Brackets::default(),
            processor,
            layout: PictureLayout::of(&plan.model),
            seq_len: plan.data.seq_len,
            head_rows: plan.model.decoder.vocab_size as u32,
            preference: plan.preference(),
        };

        let unusable = |message: &str| {
            let problem = Problem::error(Code::BadTemplate, message).at("data.reader.template");
            problem.hint("choose another with `--set template=v1`")
        };
        let turns = probe().turns;
        chat.shows_questions = chat.render(&turns, false)?.contains(&turns[0].text());
        if chat.reader.template.is_none() && !chat.shows_questions {
            return Err(unusable("the model's chat template leaves questions out").into());
        }
        if !chat.render(&turns, false)?.contains(&turns[1].text()) {
            return Err(unusable("the chat template leaves answers out").into());
        }
        let eos = codec
            .special_tokens()
            .into_iter()
            .find(|(name, _)| *name == "eos_token")
            .map(|(_, eos)| eos);
        let ready = if has_first_rules {
            chat.set_brackets(codec, eos)
        } else {
            chat.set_serving(codec, eos)
        };
        ready.map_err(|problem| unusable(&problem.message))?;
        Ok(Some(chat))
    }

    fn set_serving(&mut self, codec: &TextCodec, eos: Option<String>) -> Result<(), Problem> {
        // A template may put a token together from a role's name.
        let system = [&[Turn::new(Role::System, "Be brief.")], &probe().turns[..]].concat();
        let probes = [probe().turns, system, Conversation::with_a_call().turns];
        let mut frame = String::from_iter(probes.iter().flat_map(|turns| self.render(turns, true)));
        frame += &self.source;
        frame.extend(
            self.processor
                .as_ref()
                .map(|processor| serde_json::json!(processor.prompt).to_string()),
        );
        let control = ControlTokens::among(&frame, codec)?;
        let ending = Ending::of(
            &self.template,
            &control,
            self.reader.end_of_turn.as_deref(),
            eos.as_deref(),
        );
        self.serving = Some(Serving { control, ending: ending.ok_or_else(endless)? });
        self.uncut_samples(codec, &probe(), &[]).and_then(|_| self.refuse_omissions(&probe(), 1))
    }

    fn render(&self, turns: &[Turn], add_generation_prompt: bool) -> Result<String, Problem> {
        self.template.render(
            &self.template.messages(&turns.to_vec().into()),
            turns.len(),
            add_generation_prompt,
        )
    }

    /// The tokens that end an answer or a call. A tokenizer may merge a line end with what
    /// precedes it.
    pub fn end_ids(&self, codec: &TextCodec) -> Result<Vec<u32>> {
        if let Some(mark) = &self.reader.end_of_turn {
            let ends = |id: &u32| codec.decode(&[*id]).is_ok_and(|text| text.ends_with(mark));
            return Ok((0..codec.spec().vocab_size as u32).filter(ends).collect());
        }
        let mut samples = self.uncut_samples(codec, &probe(), &[])?;
        let call = self.serving.as_ref().map(|_| Conversation::with_a_call().up_to(2));
        samples.extend(
            call.and_then(|call| self.uncut_samples(codec, &call, &[]).ok()).into_iter().flatten(),
        );
        let mut ids = Vec::from_iter(samples.iter().filter_map(Encoded::last_supervised));
        ids.retain(|&id| codec.spec().added_tokens.iter().any(|token| token.id == id));
        ids.dedup();
        Ok(ids)
    }

    pub(super) fn question(
        &self,
        codec: &TextCodec,
        asked: Conversation,
        files: &[(String, Vec<u8>)],
    ) -> Result<Sample, Problem> {
        let (pictures, tilings) = self.decode(files)?;
        let ids = match &self.serving {
            Some(serving) => self.served_prompt(serving, codec, asked, &tilings)?,
            None => self.bracketed_prompt(codec, &asked.turns, &tilings)?,
        };
        Ok(self.with_pictures(codec, Sample::of_tokens(ids), pictures, &tilings))
    }

    /// The last sample of a conversation.
    pub(super) fn sample(
        &self,
        codec: &TextCodec,
        conversation: &Conversation,
        files: &[(String, Vec<u8>)],
        is_alone: bool,
    ) -> Result<Sample, Problem> {
        let (pictures, tilings) = self.decode(files)?;
        let mut samples = self.encode(codec, conversation, &tilings)?;
        let last = samples.pop().filter(|_| samples.is_empty() || !is_alone);
        Ok(self.sample_of(codec, last.ok_or_else(divided)?, pictures, &tilings))
    }

    fn sample_of(
        &self,
        codec: &TextCodec,
        encoded: Encoded,
        mut pictures: Vec<RgbImage>,
        tilings: &[Tiling],
    ) -> Sample {
        let Encoded { ids, supervised, pictures: count, .. } = encoded;
        let mut sample = Sample { is_conversation: true, ..Sample::from_window(&ids) };
        sample
            .labels
            .iter_mut()
            .zip(&supervised[1..])
            .for_each(|(label, &kept)| *label = label.filter(|_| kept));
        pictures.truncate(count);
        self.with_pictures(codec, sample, pictures, tilings)
    }

    fn uncut_samples(
        &self,
        codec: &TextCodec,
        conversation: &Conversation,
        tilings: &[Tiling],
    ) -> Result<Vec<Encoded>, Problem> {
        match &self.serving {
            Some(serving) => self.served_samples(serving, codec, conversation, tilings),
            None => Ok(vec![self.bracketed_sample(codec, &conversation.turns, tilings)?]),
        }
    }

    /// The conversation's samples, cut to the plan's length.
    pub(super) fn encode(
        &self,
        codec: &TextCodec,
        conversation: &Conversation,
        tilings: &[Tiling],
    ) -> Result<Vec<Encoded>, Problem> {
        let samples = self.uncut_samples(codec, conversation, tilings)?;
        samples.into_iter().map(|sample| self.cut(codec, sample, tilings)).collect()
    }

    fn cut(
        &self,
        codec: &TextCodec,
        mut encoded: Encoded,
        tilings: &[Tiling],
    ) -> Result<Encoded, Problem> {
        let length = encoded.ids.len();
        let image_id = self.image_id(codec);
        let too_long = |what: &str| {
            let message =
                format!("{what}: it has {length} tokens, and `data.seq_len` is {}", self.seq_len);
            let other_way =
                self.fewer_tokens(tilings).unwrap_or("choose a `template` that adds fewer tokens");
            fault(message, format!("raise the length with `--set seq_len=N`, or {other_way}"))
        };
        let unread = &encoded.ids[self.seq_len.min(length.saturating_sub(1))..];
        if unread.iter().any(|&id| Some(id) == image_id) {
            return Err(too_long(TOO_LONG[0]));
        }
        if encoded
            .ids
            .iter()
            .zip(&encoded.supervised)
            .any(|(&id, &supervised)| supervised && id >= self.head_rows)
        {
            return Err(fault(
                "an answer holds a token that the model cannot write",
                "remove the picture's tokens from it",
            ));
        }
        encoded.is_truncated |=
            encoded.supervised.iter().skip(self.seq_len + 1).any(|&supervised| supervised);
        encoded.lost += length.saturating_sub(self.seq_len + 1);
        encoded.ids.truncate(self.seq_len + 1);
        encoded.supervised.truncate(self.seq_len + 1);
        match encoded.supervised.iter().skip(1).any(|&supervised| supervised) {
            true => Ok(encoded),
            false if encoded.is_truncated => Err(too_long(TOO_LONG[1])),
            false => Err(fault(
                "the template leaves no token to learn from",
                "check the answer, or choose another template",
            )),
        }
    }
}

/// Where only some records are scanned, each of the others must be one sample.
pub(super) fn divided() -> Problem {
    fault(
        "the template makes several samples of a conversation, which a sampled scan cannot count",
        "scan all records, with `--set data.scan_samples=null`",
    )
}
