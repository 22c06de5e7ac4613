//! The files of a source, on disk or inline.

use std::path::PathBuf;

use encoding_rs::{Encoding, UTF_8};
use recipec_plan::Result;
use recipec_plan::schema::Source;

use super::TextFile;
use crate::inputs::{Pinned, inside};

pub(crate) struct TextInput<'a> {
    pub path: PathBuf,
    /// Its ending decides how the file is read.
    pub name: &'a str,
    inline: Option<&'a str>,
}

impl<'a> TextInput<'a> {
    pub fn all_of(pinned: &'a Pinned) -> Result<Vec<Self>> {
        let path = pinned.path();
        match pinned.source() {
            Source::File { name, .. } => Ok(vec![Self { path, name, inline: None }]),
            Source::Inline { name, text } => Ok(vec![Self { path, name, inline: Some(text) }]),
            _ => pinned
                .files()
                .iter()
                .map(|name| Ok(Self { path: inside(&path, name)?, name, inline: None }))
                .collect(),
        }
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.path.metadata().ok().filter(|_| self.inline.is_none()).map_or(0, |file| file.len())
    }

    pub fn open(
        &self,
        encoding: &'static Encoding,
        advance: impl Fn(u64) + Send + 'a,
    ) -> Result<TextFile<'a>> {
        match self.inline {
            Some(text) => TextFile::from_reader(text.as_bytes(), &self.path, self.name, UTF_8),
            None => TextFile::open(&self.path, self.name, encoding, advance),
        }
    }
}
