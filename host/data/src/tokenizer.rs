//! The native implementation of a plan's tokenizer.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use recipec_plan::schema::{AddedToken, Codec, Tokenizer};
use recipec_plan::{Code, Problem, Problems, Result};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer, Token};

use crate::confinement::{Confinement, Program};
use crate::tokenizer_json::tokenizer_json;
use crate::word_cache::{WordCache, words};
use recipec_store::digest;

pub struct TextCodec {
    spec: Tokenizer,
    /// Absent for bytes, and for a table, which is not text.
    pipeline: Option<tokenizers::Tokenizer>,
    words: Option<WordCache>,
    pieces: Option<WordCache>,
}

impl TextCodec {
    /// Loads a tokenizer and checks that it gives the ids that its description states.
    pub fn new(spec: &Tokenizer) -> Result<Self> {
        let mut codec = Self {
            spec: spec.clone(),
            pipeline: None,
            words: WordCache::of(spec),
            pieces: WordCache::for_pieces(spec),
        };
        if spec.added_tokens.iter().any(|token| token.content.is_empty()) {
            return Err(bad("an added token is empty"));
        }
        let size = match spec.codec {
            Codec::Bytes => 256,
            Codec::Table(ref table) => table.row_end().saturating_add(2),
            Codec::HuggingFace { .. } => {
                let text = tokenizer_json(spec).to_string();
                let _confinement = Confinement::of(Program::Tokenizer, text.len() / 10);
                let pipeline: tokenizers::Tokenizer = guarded(|| text.parse())?;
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

    /// The text of each special token, under the name that transformers gives it.
    pub(crate) fn special_tokens(&self) -> Vec<(&'static str, String)> {
        let special = self.spec.special;
        let roles = [
            ("bos_token", special.bos),
            ("eos_token", special.eos),
            ("pad_token", special.pad),
            ("unk_token", special.unk),
        ];
        let content = |id| {
            self.spec
                .added_tokens
                .iter()
                .find(|token| Some(token.id) == id)
                .map(|token| token.content.clone())
        };
        roles.into_iter().filter_map(|(name, id)| Some((name, content(id)?))).collect()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.spec.added_tokens.iter().any(|token| token.id == id && token.special)
    }

    /// The token that starts each document and prompt, if there is one.
    pub fn leading_id(&self) -> Option<u32> {
        self.spec.special.bos.filter(|_| self.spec.add_bos)
    }

    /// The ids that the pipeline itself puts around a text.
    pub(crate) fn frame(&self) -> Result<Vec<u32>> {
        let Some(pipeline) = &self.pipeline else { return Ok(Vec::new()) };
        Ok(guarded(|| pipeline.encode_fast("", true))?.get_ids().to_vec())
    }

    /// The ids of `text` alone, without BOS or EOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let _confinement = Confinement::of(Program::Tokenizer, text.len());
        let Some(pipeline) = &self.pipeline else {
            return Ok(self.encode_bytes(text.as_bytes()).map(|(id, _)| id).collect());
        };
        let encode = |text: &str| match &self.pieces {
            Some(known) => encode_by_pieces(pipeline, known, text),
            None => Ok(guarded(|| pipeline.encode_fast(text, false))?.get_ids().to_vec()),
        };
        match &self.words {
            Some(known) => known.encode(words(text).map(|word| (word, None)), encode),
            None => encode(text),
        }
    }

    /// Each id with the bytes of `text` that it stands for.
    pub(crate) fn encode_with_spans(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let Some(pipeline) = &self.pipeline else {
            return Ok(self.encode_bytes(text.as_bytes()).collect());
        };
        let _confinement = Confinement::of(Program::Tokenizer, text.len());
        let encoding = guarded(|| pipeline.encode(text, false))?;
        let spans = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(spans).collect())
    }

    fn encode_bytes(&self, text: &[u8]) -> impl Iterator<Item = (u32, Range<usize>)> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let (rest, byte) = (&text[end..], *text.get(end)?);
            let added =
                self.spec.added_tokens.iter().map(|token| (token.content.as_bytes(), token.id));
            let matching =
                added.filter(|(content, _)| content[0] == byte && rest.starts_with(content));
            let (length, id) =
                matching.map(|(content, id)| (content.len(), id)).max().unwrap_or((1, byte.into()));
            end += length;
            Some((id, end - length..end))
        })
    }

    /// The text of `ids`, special tokens included. Broken characters become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        if let Some(pipeline) = &self.pipeline {
            let _confinement = Confinement::of(Program::Tokenizer, ids.len());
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

/// The pipeline's own stages, without the offsets and strings that it would collect for each token.
fn encode_by_pieces(
    pipeline: &tokenizers::Tokenizer,
    known: &WordCache,
    text: &str,
) -> Result<Vec<u32>> {
    let cut = guarded(|| {
        let mut cut =
            pipeline.get_added_vocabulary().extract_and_normalize(pipeline.get_normalizer(), text);
        pipeline.get_pre_tokenizer().map_or(Ok(()), |stage| stage.pre_tokenize(&mut cut))?;
        Ok(cut)
    })?;
    let ids = |tokens: &[Token]| Vec::from_iter(tokens.iter().map(|token| token.id));
    let pieces = cut.get_splits(OffsetReferential::Normalized, OffsetType::None).into_iter();
    let pieces = pieces.map(|(piece, _, added)| (piece, added.as_deref().map(ids)));
    known.encode(pieces, |piece| Ok(ids(&guarded(|| pipeline.get_model().tokenize(piece))?)))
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
