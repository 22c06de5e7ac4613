//! The native implementation of a plan's tokenizer.

use std::panic::{AssertUnwindSafe, catch_unwind};

use recipec_plan::schema::{AddedToken, Codec, Tokenizer};
use recipec_plan::{Code, Problem, Problems, Result};
use serde_json::Value;

use crate::digest;

pub struct TextCodec {
    spec: Tokenizer,
    /// Absent for bytes.
    pipeline: Option<tokenizers::Tokenizer>,
}

impl TextCodec {
    /// Loads a tokenizer and checks that it gives the ids that its description states.
    pub fn new(spec: &Tokenizer) -> Result<Self> {
        let mut codec = Self { spec: spec.clone(), pipeline: None };
        if spec.added_tokens.iter().any(|token| token.content.is_empty()) {
            return Err(bad("an added token is empty"));
        }
        let size = match codec.tokenizer_json() {
            None => 256,
            Some(json) => {
                let pipeline: tokenizers::Tokenizer = guarded(|| json.parse())?;
                let is_moved =
                    |token: &&AddedToken| pipeline.token_to_id(&token.content) != Some(token.id);
                if let Some(AddedToken { id, content, .. }) =
                    spec.added_tokens.iter().find(is_moved)
                {
                    return Err(bad(format!(
                        "`{content}` cannot have the id {id}: it is taken, or leaves a gap"
                    )));
                }
                let highest = pipeline.get_vocab(true).into_values().max();
                codec.pipeline = Some(pipeline);
                highest.map_or(0, |id| id as usize + 1)
            }
        };
        if size > spec.vocab_size {
            return Err(bad(format!(
                "it has {size} ids, but its `vocab_size` is {}",
                spec.vocab_size
            )));
        }
        Ok(codec)
    }

    pub fn spec(&self) -> &Tokenizer {
        &self.spec
    }

    /// Changes whenever the ids of some text could.
    pub(crate) fn digest(&self) -> String {
        digest::of_bytes(serde_json::json!(self.spec).to_string().as_bytes())
    }

    /// The `tokenizer.json` of a Hugging Face tokenizer.
    pub fn tokenizer_json(&self) -> Option<String> {
        let Codec::HuggingFace { pipeline } = &self.spec.codec else { return None };
        let mut file =
            serde_json::json!({ "version": "1.0", "added_tokens": self.spec.added_tokens });
        for stage in ["normalizer", "pre_tokenizer", "post_processor", "decoder", "model"] {
            file[stage] = pipeline.get(stage).cloned().unwrap_or(Value::Null);
        }
        Some(file.to_string())
    }

    /// The token that starts each document and prompt, if there is one.
    pub fn leading_id(&self) -> Option<u32> {
        self.spec.special.bos.filter(|_| self.spec.add_bos)
    }

    /// The ids of `text` alone, without BOS or EOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        match &self.pipeline {
            Some(pipeline) => Ok(guarded(|| pipeline.encode_fast(text, false))?.get_ids().to_vec()),
            None => Ok(self.encode_bytes(text.as_bytes())),
        }
    }

    fn encode_bytes(&self, mut rest: &[u8]) -> Vec<u32> {
        let mut ids = Vec::with_capacity(rest.len());
        while let Some(&byte) = rest.first() {
            let added =
                self.spec.added_tokens.iter().map(|token| (token.content.as_bytes(), token.id));
            let matching =
                added.filter(|(content, _)| content[0] == byte && rest.starts_with(content));
            let longest = matching.map(|(content, id)| (content.len(), id)).max();
            let (length, id) = longest.unwrap_or((1, byte.into()));
            ids.push(id);
            rest = &rest[length..];
        }
        ids
    }

    /// The text of `ids`, special tokens included. Broken characters become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        if let Some(pipeline) = &self.pipeline {
            return guarded(|| pipeline.decode(ids, false));
        }
        let mut bytes = Vec::new();
        for &id in ids {
            match self.spec.added_tokens.iter().find(|token| token.id == id) {
                Some(token) => bytes.extend(token.content.bytes()),
                None => bytes.extend(u8::try_from(id)),
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// The `tokenizers` crate panics on some malformed vocabularies.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(bad),
        Err(_) => Err(bad("its stages contradict each other")),
    }
}

fn bad(cause: impl std::fmt::Display) -> Problems {
    Problem::error(Code::BadTokenizer, format!("the tokenizer cannot be used: {cause}"))
        .at("tokenizers")
        .hint("check that its files are whole and belong together, then build again")
        .into()
}

/// Turns generated ids into text as they come. A token's text depends on its neighbours, and a
/// character may span several tokens.
pub struct Detokenizer<'a> {
    codec: &'a TextCodec,
    /// Ids that are already shown, kept as context, and then those that are not.
    window: Vec<u32>,
    shown: usize,
}

impl<'a> Detokenizer<'a> {
    pub fn after(codec: &'a TextCodec, prompt: &[u32]) -> Self {
        Self { codec, window: prompt.to_vec(), shown: prompt.len() }
    }

    /// The text that `id` completes, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        const LONGEST_CHARACTER: usize = 4;
        self.window.push(id);
        let text = self.pending()?;
        let is_waiting = text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER);
        if is_waiting && self.window.len() - self.shown < 2 * LONGEST_CHARACTER {
            return Ok(String::new());
        }
        self.window.drain(..self.shown);
        self.shown = self.window.len();
        Ok(text)
    }

    /// The text that is still held back.
    pub fn pending(&self) -> Result<String> {
        let before = self.codec.decode(&self.window[..self.shown])?;
        match self.codec.decode(&self.window)?.strip_prefix(&before) {
            Some(text) => Ok(text.to_owned()),
            None => self.codec.decode(&self.window[self.shown..]),
        }
    }
}
