//! Finds the bytes of a conversation's pictures.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use recipec_plan::{Code, Problem, Problems, Result};

use super::index::Index;
use super::{Conversation, Picture, fault};
use recipec_store::files;
use recipec_store::files::inside;
use recipec_store::inputs::{Folder, Watch};

const MAX_FILE_BYTES: u64 = 1 << 30;

/// The pinned files of the `images` input, if it is bound.
pub(super) struct Pictures(pub Option<Arc<Watch>>);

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

    /// The files of an absolute folder that records name. The scan reports those that are missing.
    pub fn named_in(indexes: &[Index], folder: &Path) -> Result<Vec<String>> {
        let mut names = BTreeSet::new();
        for index in indexes {
            for record in 0..index.len() {
                names.extend(Self::named_by(&index.get(record)?, folder));
            }
        }
        Ok(Self::present(names, folder))
    }

    pub fn named_by(record: &Conversation, folder: &Path) -> impl Iterator<Item = String> {
        record.pictures.iter().filter_map(|picture| match picture {
            Picture::File(name) => Self::relative(folder, name),
            Picture::Member { .. } | Picture::Base64(_) => None,
        })
    }

    pub fn present(names: BTreeSet<String>, folder: &Path) -> Vec<String> {
        names.into_iter().filter(|name| folder.join(name).is_file()).collect()
    }

    /// Each picture's name for messages, and its file's content.
    pub fn load(
        &self,
        conversation: &Conversation,
        index: Option<&Index>,
    ) -> Result<Vec<(String, Vec<u8>)>, Problem> {
        let load = |picture: &Picture| match picture {
            Picture::File(name) => {
                let (watch, file) = self.find(name)?;
                let bytes = watch.reading(&file, |path| files::read_limited(path, MAX_FILE_BYTES));
                Ok((name.clone(), bytes.map_err(unreadable)?))
            }
            Picture::Member { shard, offset, len } => {
                let index =
                    index.ok_or_else(|| fault("a picture has no shard", "name its file"))?;
                let source = &index.source;
                let file = if source.files().is_empty() {
                    files::name_of(&index.root)
                } else {
                    shard.clone()
                };
                let read = |_: &Path| {
                    Folder::Local(source.folder()).read_at(&file, *offset, MAX_FILE_BYTES.min(*len))
                };
                let bytes = source
                    .watch()
                    .map_or_else(|| read(&index.root), |watch| watch.reading(&file, read));
                Ok((shard.clone(), bytes.map_err(unreadable)?))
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

    fn find(&self, name: &str) -> Result<(&Watch, String), Problem> {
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
        let watch = self.0.as_ref().ok_or_else(unbound)?;
        let hint = "names are relative to the folder that is bound to `images`";
        match Self::relative(watch.folder(), name) {
            Some(file) if watch.covers(&file) => Ok((watch, file)),
            Some(_) => Err(fault(format!("a picture is missing: `{name}`"), hint)),
            None => Err(fault(format!("a picture lies outside its folder: `{name}`"), hint)),
        }
    }
}

/// A file that has changed is no fault of one record.
fn unreadable(problems: Problems) -> Problem {
    if let Some(change) = problems.iter().find(|it| it.code == Code::ChangedInput.name()) {
        return change.clone();
    }
    let cause = problems.iter().map(|problem| problem.message.as_str()).collect::<String>();
    fault(format!("a picture cannot be read: {cause}"), "restore the file")
}
