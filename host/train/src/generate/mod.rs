//! Continuing a text, answering a question, translating, and making up rows.

mod beams;
mod rows;
mod sampling;

use recipec_data::export::stop_ids;
use recipec_data::{Before, Chat, Detokenizer, Sample, SourceCodec, TextCodec};
use recipec_model::KvCache;
use recipec_plan::schema::{Positions, Reader};
use recipec_plan::{Code, Plan, Problem, Problems, Result};
use serde::Serialize;

pub use self::sampling::Sampling;

const USUAL_BEAMS: usize = 4;

/// Appends tokens to the cache, and gives the logits of the token after them.
type NextLogits<'a> = Box<dyn Fn(&Sample, &mut KvCache) -> Result<Vec<f32>> + 'a>;

pub struct Generator<'a> {
    codec: &'a TextCodec,
    chat: Option<Chat>,
    sources: Option<SourceCodec>,
    reader: Reader,
    next_logits: NextLogits<'a>,
    end_ids: Vec<u32>,
    /// The most tokens that the model sees at once.
    context: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Decoding {
    Sampled(Sampling),
    /// Beam search of this width.
    Beams(usize),
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    EndToken,
    Length,
}

impl<'a> Generator<'a> {
    pub(crate) fn new(
        plan: &Plan,
        codec: &'a TextCodec,
        next_logits: NextLogits<'a>,
    ) -> Result<Self> {
        let chat = Chat::of(plan, codec)?;
        let end_ids = stop_ids(plan, codec, chat.as_ref())?;
        let context = match plan.model.decoder.positions {
            Positions::Learned { max_len } => max_len,
            ref other => plan.data.seq_len.max(other.max_len().unwrap_or(0)),
        };
        let sources = SourceCodec::of(plan)?;
        let reader = plan.data.reader.clone();
        Ok(Self { codec, chat, sources, reader, next_logits, end_ids, context })
    }

    /// Whether what it writes replies to the prompt, instead of continuing it.
    pub fn replies(&self) -> bool {
        self.chat.is_some() || self.sources.is_some()
    }

    /// Translations are searched for, unless the user says otherwise.
    pub fn usual_beams(&self) -> Option<usize> {
        self.sources.as_ref().map(|_| USUAL_BEAMS)
    }

    /// The logits of the tokens, without the rows that pad the vocabulary.
    fn logits(&self, piece: &Sample, cache: &mut KvCache) -> Result<Vec<f32>> {
        let mut logits = (self.next_logits)(piece, cache)?;
        logits.truncate(self.codec.spec().vocab_size);
        if !logits.iter().all(|logit| logit.is_finite()) {
            let problem = Problem::error(Code::NonFinite, "the model's output is not finite");
            return Err(problem.hint("its training diverged: use an earlier checkpoint").into());
        }
        Ok(logits)
    }

    fn too_long(&self, tokens: usize) -> String {
        format!("the prompt has {tokens} tokens, and the model sees {}", self.context)
    }

    pub fn require_answerable(&self, question: &Sample) -> Result<(), Problem> {
        match question.tokens.len() {
            0 => {
                Err(Problem::error(Code::InvalidValue, "the template makes nothing of this prompt")
                    .hint("add an `--image`"))
            }
            tokens if tokens > self.context => {
                Err(Problem::error(Code::SequenceTooLong, self.too_long(tokens))
                    .hint("use fewer pictures or words"))
            }
            _ => Ok(()),
        }
    }

    /// What `generate` continues: a source to translate, a question in the model's template, or else the text as it is.
    /// `pictures` are names and file contents. An empty text starts a new document.
    pub fn prompt(
        &self,
        (before, text): (&Before, &str),
        pictures: &[(String, Vec<u8>)],
        problems: &mut Problems,
    ) -> Result<Sample> {
        if let Some(chat) = &self.chat {
            let prompt = chat.prompt(self.codec, (before, text), pictures)?;
            if !text.is_empty()
                && chat.prompt(self.codec, (before, &format!("{text} else")), pictures)?.tokens
                    == prompt.tokens
            {
                let message =
                    "this model's template leaves the question out, so it only describes pictures";
                problems.push(Problem::warning(Code::NoEffect, message).at("--prompt"));
            }
            return Ok(self.require_answerable(&prompt).map(|()| prompt)?);
        }
        if !pictures.is_empty() {
            return Err(Problem::error(Code::Conflict, "this model has no image encoder")
                .hint("leave out `--image`")
                .into());
        }
        if let Some(sources) = &self.sources {
            return sources.prompt(text);
        }
        let special = self.codec.spec().special;
        let mut ids = self.codec.encode(text)?;
        if let Some(bos) = self.codec.leading_id().filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        if ids.is_empty() {
            let message = "the prompt is empty, and the tokenizer has no token to start from";
            let problem =
                Problem::error(Code::InvalidValue, message).hint("give some text with `--prompt`");
            ids.push(special.eos.or(special.bos).ok_or(problem)?);
        }
        if ids.len() > self.context {
            problems.push(Problem::warning(
                Code::SequenceTooLong,
                self.too_long(ids.len()) + ": its start is left out",
            ));
            ids.drain(..ids.len() - self.context);
        }
        Ok(Sample::of_tokens(ids))
    }

    /// Passes the continuation to `emit` as it comes. Returns its number of tokens.
    pub fn generate(
        &self,
        prompt: Sample,
        max_tokens: usize,
        decoding: &Decoding,
        mut emit: impl FnMut(&str) -> Result<()>,
    ) -> Result<(usize, Stop)> {
        let mut text = Detokenizer::after(self.codec, &prompt.tokens);
        let room = self.context + 1 - prompt.tokens.len().min(self.context);
        let mut found = Vec::new().into_iter();
        let (sampling, max_tokens) = match *decoding {
            Decoding::Sampled(sampling) => (Some(sampling), max_tokens),
            Decoding::Beams(width) => {
                found = self.search(&prompt, max_tokens.min(room), width)?.into_iter();
                (None, found.len())
            }
        };
        let (mut window, mut unread) = (prompt.tokens.clone(), prompt);
        let mut cache = KvCache::default();
        let mut generated = max_tokens;
        for count in 0..max_tokens {
            if window.len() > self.context {
                if self.replies() {
                    generated = count;
                    break;
                }
                // Cached keys hold their positions, so the later half is read again from the start.
                window.drain(..window.len() - self.context.div_ceil(2));
                cache = KvCache::default();
                unread = Sample::of_tokens(window.clone());
            }
            let id = match sampling {
                Some(sampling) => sampling.choose(&self.logits(&unread, &mut cache)?, count as u64),
                None => found.next().unwrap_or_default(),
            };
            if self.end_ids.contains(&id) {
                // An ordinary token may hold the last of the answer, before the line end.
                let last = if self.codec.is_special(id) { String::new() } else { text.push(id)? };
                emit(&(last.trim_end().to_owned() + &text.pending()?))?;
                return Ok((count, Stop::EndToken));
            }
            window.push(id);
            unread = Sample::of_tokens(vec![id]);
            emit(&text.push(id)?)?;
        }
        emit(&text.pending()?).map(|()| (generated, Stop::Length))
    }
}
