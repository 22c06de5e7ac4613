//! From a conversation to ids, labels and tiles.

mod text;

use std::ops::Range;

use image::RgbImage;
use recipec_plan::schema::{Conversations, ImageProcessor};
use recipec_plan::{Code, Plan, Problem, Problems, Result};

use super::messages::fault;
use super::template::Template;
use super::{Role, Turn, mark_pictures, picture_count};
use crate::picture::{self, Grid};
use crate::{Sample, TextCodec};

pub struct Chat {
    reader: Conversations,
    source: String,
    template: Template,
    /// Written after each answer, if the template itself puts no special token there.
    added_end: Option<String>,
    /// White space that the template puts before an answer and not in a prompt. The model must
    /// learn to write it.
    lead: String,
    processor: Option<ImageProcessor>,
    tokens_per_tile: usize,
    seq_len: usize,
    /// Higher ids can be read, and not predicted.
    head_rows: u32,
}

/// A conversation's ids, and which of them are supervised.
pub(super) struct Encoded {
    ids: Vec<u32>,
    supervised: Vec<bool>,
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
}

fn probe() -> [Turn; 2] {
    [Turn::new(Role::User, "Which?"), Turn::new(Role::Assistant, "This one")]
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
        let image_token = processor.as_ref().map(|processor| &*processor.prompt.token);
        let template = Template::new(&source, codec.special_tokens(), image_token)?;
        let (tokens_per_tile, seq_len) = (plan.model.tokens_per_tile(), plan.data.seq_len);
        let mut chat = Self {
            reader,
            source,
            template,
            added_end: None,
            lead: String::new(),
            processor,
            tokens_per_tile,
            seq_len,
            head_rows: plan.model.decoder.vocab_size as u32,
        };

        let unusable = |message: &str| {
            let problem = Problem::error(Code::BadTemplate, message).at("data.reader.template");
            problem.hint("choose another with `--set template=v1`")
        };
        if chat.reader.template.is_none()
            && !chat.render(&probe(), false)?.contains(&probe()[0].text())
        {
            return Err(unusable("the model's chat template leaves questions out").into());
        }
        let asked = chat.render(&probe()[..1], true);
        let (whole, answers) = chat
            .render_with_answers(&probe(), &[], false)
            .map_err(|problem| unusable(&problem.message))?;
        let lead =
            answers.first().and_then(|answer| whole[..answer.start].strip_prefix(&asked.ok()?));
        chat.lead = lead.filter(|lead| lead.trim().is_empty()).unwrap_or_default().to_owned();
        // LLaVA-1.5's published template is such a one, although it was trained with the token.
        if chat.reader.end_of_turn.is_none() && chat.end_of_turn_id(codec)?.is_none() {
            let eos = codec.special_tokens().into_iter().find(|(name, _)| *name == "eos_token");
            let (_, eos) = eos.ok_or_else(|| {
                unusable("neither the chat template nor the tokenizer ends an answer")
            })?;
            chat.added_end = Some(eos);
        }
        Ok(Some(chat))
    }

    pub fn template_for_export(&self) -> String {
        self.template.for_export(&self.source)
    }

    /// The special token that follows an answer.
    fn end_of_turn_id(&self, codec: &TextCodec) -> Result<Option<u32>> {
        let Encoded { ids, supervised, .. } = self.encode_all(codec, &probe(), &[])?;
        let last = supervised.iter().rposition(|&supervised| supervised).map(|index| ids[index]);
        Ok(last.filter(|&id| codec.is_special(id)))
    }

    /// The tokens that end an answer. A tokenizer may merge a line end with what precedes it.
    pub fn end_ids(&self, codec: &TextCodec) -> Result<Vec<u32>> {
        let Some(mark) = &self.reader.end_of_turn else {
            return Ok(self.end_of_turn_id(codec)?.into_iter().collect());
        };
        let ends = |id: &u32| codec.decode(&[*id]).is_ok_and(|text| text.ends_with(mark));
        Ok((0..codec.spec().vocab_size as u32).filter(ends).collect())
    }

    /// The start of an answer to `question`. Pictures come first, unless `<image>` marks them.
    pub fn prompt(
        &self,
        codec: &TextCodec,
        question: &str,
        files: &[(String, Vec<u8>)],
    ) -> Result<Sample> {
        let is_bare = question.is_empty() && !files.is_empty();
        let mut turns =
            [Turn::new(Role::User, if is_bare { &self.reader.caption_prompt } else { question })];
        mark_pictures(&mut turns, files.len());
        if picture_count(&turns) != files.len() {
            let message = format!(
                "the prompt marks {} pictures, and {} are given",
                picture_count(&turns),
                files.len()
            );
            return Err(Problem::error(Code::Conflict, message)
                .hint("write one `<image>` for each `--image`, or none")
                .into());
        }
        Ok(self.question(codec, &turns, files)?)
    }

    pub(super) fn question(
        &self,
        codec: &TextCodec,
        turns: &[Turn],
        files: &[(String, Vec<u8>)],
    ) -> Result<Sample, Problem> {
        let (pictures, grids) = self.decode(files)?;
        let (text, _) = self.render_with_answers(turns, &grids, true)?;
        let mut ids = codec.encode(&text).map_err(only)?;
        if let Some(bos) = codec.leading_id().filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(self.with_pictures(codec, Sample::of_tokens(ids), pictures))
    }

    pub(super) fn sample(
        &self,
        codec: &TextCodec,
        turns: &[Turn],
        files: &[(String, Vec<u8>)],
    ) -> Result<Sample, Problem> {
        let (pictures, grids) = self.decode(files)?;
        let Encoded { ids, supervised, .. } = self.encode(codec, turns, &grids)?;
        let mut sample = Sample::from_window(&ids);
        sample
            .labels
            .iter_mut()
            .zip(&supervised[1..])
            .for_each(|(label, &kept)| *label = label.filter(|_| kept));
        Ok(self.with_pictures(codec, sample, pictures))
    }

    pub(super) fn decode(
        &self,
        files: &[(String, Vec<u8>)],
    ) -> Result<(Vec<RgbImage>, Vec<Grid>), Problem> {
        let decode = |(name, bytes): &(String, Vec<u8>)| {
            let blind = || {
                fault(
                    "there is a picture, and the model has no image encoder",
                    "use the `llava` recipe",
                )
            };
            let processor = self.processor.as_ref().ok_or_else(blind)?;
            picture::decode(bytes, processor)
                .and_then(|picture| {
                    picture::grid_of(processor, picture.dimensions()).map(|grid| (picture, grid))
                })
                .map_err(|cause| {
                    fault(
                        format!("a picture cannot be used: `{name}`: {cause}"),
                        "replace the file",
                    )
                })
        };
        files.iter().map(decode).collect()
    }

    pub(super) fn clips_any(&self, files: &[(String, Vec<u8>)]) -> bool {
        self.processor
            .iter()
            .any(|processor| files.iter().any(|(_, bytes)| picture::is_clipped(bytes, processor)))
    }

    fn image_id(&self, codec: &TextCodec) -> Option<u32> {
        codec.spec().added_id(&self.processor.as_ref()?.prompt.token)
    }

    fn with_pictures(
        &self,
        codec: &TextCodec,
        mut sample: Sample,
        pictures: Vec<RgbImage>,
    ) -> Sample {
        if let Some(processor) = &self.processor {
            let id = self.image_id(codec);
            for picture in pictures {
                let tiles =
                    picture::tiles_of(processor, picture, self.tokens_per_tile.isqrt() as u32);
                let before = (sample.tiles.len() * self.tokens_per_tile) as u32;
                sample.image_rows.extend(tiles.rows.iter().map(|row| before + row));
                sample.tiles.extend(tiles.numbers);
                sample.filled.extend(tiles.filled);
            }
            sample.image_positions =
                (0..sample.tokens.len()).filter(|&at| Some(sample.tokens[at]) == id).collect();
        }
        sample
    }

    /// The conversation, cut to the plan's length.
    pub(super) fn encode(
        &self,
        codec: &TextCodec,
        turns: &[Turn],
        grids: &[Grid],
    ) -> Result<Encoded, Problem> {
        let mut encoded = self.encode_all(codec, turns, grids)?;
        let (length, image_id) = (encoded.ids.len(), self.image_id(codec));
        let too_long = |what: &str| {
            let message =
                format!("{what}: it has {length} tokens, and `data.seq_len` is {}", self.seq_len);
            fault(
                message,
                if grids.iter().any(Option::is_some) {
                    "raise the length with `--set seq_len=N`, or use fewer tiles: `tiling=false` or a lower `max_crops`"
                } else {
                    "raise the length with `--set seq_len=N`, or choose a `template` that adds fewer tokens"
                },
            )
        };
        let unread = &encoded.ids[self.seq_len.min(length.saturating_sub(1))..];
        if unread.iter().any(|&id| Some(id) == image_id) {
            return Err(too_long("the end of a sample cuts through a picture"));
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
        encoded.is_truncated =
            encoded.supervised.iter().skip(self.seq_len + 1).any(|&supervised| supervised);
        encoded.lost = length.saturating_sub(self.seq_len + 1);
        encoded.ids.truncate(self.seq_len + 1);
        encoded.supervised.truncate(self.seq_len + 1);
        match encoded.supervised.iter().skip(1).any(|&supervised| supervised) {
            true => Ok(encoded),
            false if encoded.is_truncated => {
                Err(too_long("a sample ends before its answer begins"))
            }
            false => Err(fault(
                "the template leaves no token to learn from",
                "check the answer, or choose another template",
            )),
        }
    }

    fn encode_all(
        &self,
        codec: &TextCodec,
        turns: &[Turn],
        grids: &[Grid],
    ) -> Result<Encoded, Problem> {
        let (text, answers) = self.render_with_answers(turns, grids, false)?;
        let mut tokens = codec.encode_with_spans(&text).map_err(only)?;
        if let Some((ImageProcessor { prompt, .. }, id)) =
            self.processor.as_ref().zip(self.image_id(codec))
            && tokens.iter().filter(|token| token.0 == id).count()
                != text.matches(&prompt.token).count()
        {
            return Err(fault(
                "the tokenizer does not keep a picture's tokens apart",
                "use the model's own tokenizer",
            ));
        }
        if let Some(bos) =
            codec.leading_id().filter(|&bos| tokens.first().is_none_or(|(id, _)| *id != bos))
        {
            tokens.insert(0, (bos, 0..0));
        }
        let mut supervised = vec![false; tokens.len()];
        for Range { start, mut end } in answers {
            let start = text[..start].strip_suffix(&self.lead).map_or(start, str::len);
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
            is_truncated: false,
            lost: 0,
        })
    }
}
