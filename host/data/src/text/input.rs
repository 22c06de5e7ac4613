//! The files of a source, on disk or inline.

use std::path::PathBuf;

use recipec_plan::Result;
use recipec_plan::schema::Source;

use super::{TextFile, TextSettings};
use recipec_store::files::inside;
use recipec_store::inputs::Pinned;

#[derive(Clone)]
pub struct TextInput<'a> {
    pub path: PathBuf,
    /// Within its source. Its ending decides how the file is read.
    pub name: String,
    inline: Option<&'a str>,
}

impl<'a> TextInput<'a> {
    pub fn on_disk(path: PathBuf, name: &str) -> Self {
        Self { path, name: name.to_owned(), inline: None }
    }

    pub(crate) fn all_of(pinned: &'a Pinned) -> Result<Vec<Self>> {
        let path = pinned.path();
        match pinned.source() {
            Source::File { name, .. } => Ok(vec![Self::on_disk(path, name)]),
            Source::Inline { name, text } => {
                Ok(vec![Self { inline: Some(text), ..Self::on_disk(path, name) }])
            }
            _ => pinned
                .files()
                .iter()
                .map(|name| Ok(Self::on_disk(inside(&path, name)?, name)))
                .collect(),
        }
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.path.metadata().ok().filter(|_| self.inline.is_none()).map_or(0, |file| file.len())
    }

    pub fn open(
        &self,
        settings: TextSettings,
        advance: impl Fn(u64) + Send + 'a,
    ) -> Result<TextFile<'a>> {
        match self.inline {
            Some(text) => {
                TextFile::from_reader(text.as_bytes(), &self.path, &self.name, settings.in_utf8())
            }
            None => TextFile::open(&self.path, &self.name, settings, advance),
        }
    }
}
