//! Continuing a text, answering a question, translating, and making up rows.

mod batches;
mod beams;
mod rows;
mod sampling;
mod texts;

use recipec_data::export::stop_ids;
use recipec_data::{Before, Chat, Sample, SourceCodec, TextCodec};
use recipec_graph::Graph;
use recipec_model::KvCache;
use recipec_ops::Backend;
use recipec_plan::schema::{Positions, Reader};
use recipec_plan::{Code, Plan, Problem, Problems, Result};
use serde::Serialize;

pub use self::sampling::Sampling;
pub use self::texts::Progress;

const USUAL_BEAMS: usize = 4;

/// As `Network::next_logits`.
type NextLogits<'a> =
    Box<dyn Fn(&[usize], Vec<Sample>, &mut KvCache) -> Result<Vec<Vec<f32>>> + 'a>;

pub(crate) struct Predictor<'a> {
    pub graph: &'a Graph,
    pub backend: &'a Backend,
    pub next_logits: NextLogits<'a>,
}

/// A prompt to continue. One without tokens gets an empty text.
pub struct Request<T> {
    /// The caller's own, which comes back with the text.
    pub label: T,
    pub prompt: Sample,
    pub max_tokens: usize,
}

pub struct Generator<'a> {
    codec: &'a TextCodec,
    chat: Option<Chat>,
    sources: Option<SourceCodec>,
    reader: Reader,
    model: Predictor<'a>,
    batch: Option<usize>,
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
    pub(crate) fn new(plan: &Plan, codec: &'a TextCodec, model: Predictor<'a>) -> Result<Self> {
        let chat = Chat::of(plan, codec)?;
        let end_ids = stop_ids(plan, codec, chat.as_ref())?;
        let context = match plan.model.decoder.positions {
            Positions::Learned { max_len } => max_len,
            ref other => plan.data.seq_len.max(other.max_len().unwrap_or(0)),
        };
        let sources = SourceCodec::of(plan)?;
        let reader = plan.data.reader.clone();
        Ok(Self { codec, chat, sources, reader, model, batch: None, end_ids, context })
    }

    /// Whether what it writes replies to the prompt, instead of continuing it.
    pub fn replies(&self) -> bool {
        self.chat.is_some() || self.sources.is_some()
    }

    /// Translations are searched for, unless the user says otherwise.
    pub fn usual_beams(&self) -> Option<usize> {
        self.sources.as_ref().map(|_| USUAL_BEAMS)
    }

    /// The logits after a piece of each sequence, without those that pad the vocabulary.
    fn logits(
        &self,
        sequences: &[usize],
        pieces: Vec<Sample>,
        cache: &mut KvCache,
    ) -> Result<Vec<Vec<f32>>> {
        let mut logits = self.in_passes(sequences, pieces, cache)?;
        logits.iter_mut().for_each(|row| row.truncate(self.codec.spec().vocab_size));
        // Without an early exit, the loop is vectorised.
        if !logits.iter().all(|row| row.iter().fold(true, |all, logit| all & logit.is_finite())) {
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
}
