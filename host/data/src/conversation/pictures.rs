//! Finds the bytes of a conversation's pictures, and pins the folder that holds them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base64::Engine;
use recipec_plan::{Problem, Result};

use super::index::Index;
use super::{Conversation, Picture, fault};
use crate::inputs::{Folder, inside};
use crate::{Reading, digest, files};

const MAX_FILE_BYTES: u64 = 1 << 30;

/// The absolute folder that the `images` input names, if it is bound.
pub(super) struct Pictures(pub Option<PathBuf>);

impl Pictures {
    /// A file's name inside the folder. An absolute path is fine if it leads there.
    fn relative(folder: &Path, name: &str) -> Option<String> {
        let path = Path::new(name);
        let linked = || Some(files::resolved(files::parent(path)).ok()?.join(path.file_name()?));
        let path = if path.is_absolute() && !path.starts_with(folder) {
            linked()?
        } else {
            path.to_owned()
        };
        let name = path.strip_prefix(folder).unwrap_or(&path).to_str()?;
        inside(folder, name).is_ok().then(|| name.to_owned())
    }

    pub fn are_named_in(indexes: &[Index]) -> bool {
        let mut all =
            indexes.iter().flat_map(|index| (0..index.len()).flat_map(|record| index.get(record)));
        all.any(|record| record.pictures.iter().any(|picture| matches!(picture, Picture::File(_))))
    }

    /// Over the files that exist. The scan reports those that do not.
    pub fn digest<'a>(
        &self,
        indexes: impl Iterator<Item = &'a Index>,
        reading: &Reading,
    ) -> Result<String> {
        let Some(folder) = &self.0 else { return Ok(String::new()) };
        let mut names = BTreeSet::new();
        for index in indexes {
            for record in 0..index.len() {
                names.extend(index.get(record)?.pictures.iter().filter_map(
                    |picture| match picture {
                        Picture::File(name) => Self::relative(folder, name),
                        Picture::Member { .. } | Picture::Base64(_) => None,
                    },
                ));
            }
        }
        let names: Vec<_> = names.into_iter().filter(|name| folder.join(name).is_file()).collect();
        digest::of_many_files(folder, &names, reading.cache, reading.progress)
    }

    /// Each picture's name for messages, and its file's content.
    pub fn load(
        &self,
        conversation: &Conversation,
        source: &Path,
    ) -> Result<Vec<(String, Vec<u8>)>, Problem> {
        let first = |problems: recipec_plan::Problems| {
            let cause = problems.iter().map(|problem| problem.message.as_str()).collect::<String>();
            fault(format!("a picture cannot be read: {cause}"), "restore the file")
        };
        let load = |picture: &Picture| match picture {
            Picture::File(name) => Ok((
                name.clone(),
                files::read_limited(&self.find(name)?, MAX_FILE_BYTES).map_err(first)?,
            )),
            Picture::Member { shard, offset, len } => {
                let (folder, file) = match source.is_dir() {
                    true => (source, shard.clone()),
                    false => (files::parent(source), files::name_of(source)),
                };
                let bytes =
                    Folder::Local(folder.into()).read_at(&file, *offset, MAX_FILE_BYTES.min(*len));
                Ok((shard.clone(), bytes.map_err(first)?))
            }
            Picture::Base64(text) => match base64::prelude::BASE64_STANDARD.decode(text) {
                Ok(bytes) => Ok(("data URL".to_owned(), bytes)),
                Err(error) => Err(fault(
                    format!("a data URL is not base64: {error}"),
                    "encode the picture again",
                )),
            },
        };
        conversation.pictures.iter().map(load).collect()
    }

    fn find(&self, name: &str) -> Result<PathBuf, Problem> {
        if name.starts_with("http://") || name.starts_with("https://") {
            return Err(fault(
                format!("a picture is a web address: {name}"),
                "download the pictures, and name their files",
            ));
        }
        let unbound = || {
            fault(
                format!("a record names a picture file: `{name}`"),
                "bind its folder with `--input images=FOLDER`",
            )
        };
        let folder = self.0.as_ref().ok_or_else(unbound)?;
        let hint = "names are relative to the folder that is bound to `images`";
        match Self::relative(folder, name).map(|name| folder.join(name)) {
            Some(path) if path.is_file() => Ok(path),
            Some(_) => Err(fault(format!("a picture is missing: `{name}`"), hint)),
            None => Err(fault(format!("a picture lies outside its folder: `{name}`"), hint)),
        }
    }
}
