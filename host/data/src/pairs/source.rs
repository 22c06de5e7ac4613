//! From a text to what an encoder-decoder starts from.

use recipec_plan::schema;
use recipec_plan::{Code, Plan, Problem, Result};

use crate::{Sample, TextCodec};

pub struct SourceCodec {
    pub(super) codec: TextCodec,
    pub(super) reader: schema::Pairs,
    pub(super) seq_len: u64,
}

impl SourceCodec {
    /// `None` for a plan that does not read pairs.
    pub fn of(plan: &Plan) -> Result<Option<Self>> {
        let Some((tokenizer, reader)) =
            plan.source_tokenizer()?.zip(plan.data.reader.pairs().cloned())
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            codec: TextCodec::new(tokenizer)?,
            reader,
            seq_len: plan.data.seq_len as u64,
        }))
    }

    pub fn codec(&self) -> &TextCodec {
        &self.codec
    }

    /// The ids of text that fit in a source, and in a target.
    pub(super) fn room(&self) -> [u64; 2] {
        [1 + u64::from(self.reader.source_start.is_some()), 1]
            .map(|frame| self.seq_len.saturating_sub(frame))
    }

    pub(super) fn start_with(&self, source: Vec<u32>) -> Sample {
        Sample { source, ..Sample::of_tokens(vec![self.reader.target_start]) }
    }

    pub fn prompt(&self, text: &str) -> Result<Sample> {
        if text.trim().is_empty() {
            let problem = Problem::error(Code::InvalidValue, "there is nothing to translate");
            return Err(problem
                .hint("give a source with `--prompt`, or a file of them with `--prompts`")
                .into());
        }
        let ids = self.codec.encode(&format!("{}{}", self.reader.prefix, text.trim()))?;
        let room = self.room()[0] as usize;
        if ids.len() > room {
            let message =
                format!("the source has {} tokens, and the model reads {room}", ids.len());
            let problem = Problem::error(Code::SequenceTooLong, message);
            return Err(problem.hint("translate a sentence at a time").into());
        }
        Ok(self.start_with(
            self.reader
                .source_start
                .into_iter()
                .chain(ids)
                .chain(self.codec.spec().special.eos)
                .collect(),
        ))
    }
}
