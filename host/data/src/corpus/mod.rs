//! Text corpora as streams of tokens, and the windows that pretraining cuts from them.

mod cutter;
mod indexed;
mod listing;
mod tokenize;
mod windows;

use std::sync::Arc;

use recipec_plan::schema::{Data, Source};
use recipec_plan::{Problems, Result};

pub(crate) use self::indexed::{TokenFile, pair_of};
pub use self::listing::corpus_files;
use self::tokenize::TextInput;
pub(crate) use self::windows::{Epoch, Pool, Span};
use crate::inputs::{Pinned, inside};
use crate::{Cache, Progress, TextCodec};

/// What reading a corpus needs.
pub(crate) struct Reading<'a> {
    pub data: &'a Data,
    pub codec: &'a TextCodec,
    pub cache: &'a Cache,
    pub progress: &'a dyn Progress,
}

/// A token file, and how a split divides it.
pub(crate) struct Shard {
    pub file: Arc<TokenFile>,
    /// A corpus of documents is divided between documents, and long texts at any token.
    pub has_documents: bool,
}

impl Reading<'_> {
    /// The tokens of one source. Text is tokenized into the cache, unless it is there already.
    pub fn shards(&self, pinned: &Pinned, problems: &mut Problems) -> Result<Vec<Shard>> {
        let path = pinned.path();
        let (mut texts, mut prefixes) = (Vec::new(), Vec::new());
        match pinned.source() {
            Source::Megatron { .. } => prefixes.push(path.to_owned()),
            Source::File { name, .. } => {
                texts.push(TextInput { path: path.into(), name, inline: None })
            }
            Source::Inline { name, text } => {
                texts.push(TextInput { path: path.into(), name, inline: Some(text) });
            }
            Source::Folder { files, .. } => {
                for name in files.iter().filter(|name| !name.ends_with(".idx")) {
                    let path = inside(path, name)?;
                    match name.ends_with(".bin") {
                        true => prefixes.push(path.with_extension("")),
                        false => texts.push(TextInput { path, name, inline: None }),
                    }
                }
            }
        }
        let mut shards = Vec::new();
        for (index, prefix) in prefixes.iter().enumerate() {
            let file = TokenFile::open(prefix)?;
            file.check_ids(&format!("{} {index}", pinned.digest()), self)?;
            shards.push(Shard { has_documents: file.documents() > 1, file: Arc::new(file) });
        }
        if !texts.is_empty() {
            shards.push(tokenize::cached(&texts, &pinned.digest(), self, problems)?);
        }
        Ok(shards)
    }
}
