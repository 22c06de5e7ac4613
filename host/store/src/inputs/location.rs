//! What a path names.

use std::path::{Path, PathBuf};

use recipec_schema::schema::Source;
use recipec_schema::wording::nearest;
use recipec_schema::{Code, Problem, Result};

use super::Folder;
use crate::files::Lease;
use crate::hub::Repository;
use crate::{Cache, Progress, digest, files, layout};

#[derive(Clone, Debug)]
pub enum Location {
    File(PathBuf),
    Folder(Folder),
    /// One checkpoint of an earlier run, which that run now leaves in place.
    Checkpoint(Folder, Lease),
    /// The prefix of a `.bin` and `.idx` pair.
    Megatron(PathBuf),
}

impl Location {
    pub fn find(path: &Path) -> Result<Self> {
        if let Some(spec) = path.to_str().and_then(|path| path.strip_prefix("hf:")) {
            return Ok(Self::Folder(Folder::Hub(Repository::find(spec)?.into())));
        }
        if layout::is_run(path) {
            let unsaved = || {
                Problem::error(Code::BadCheckpoint, "this run has saved no checkpoint")
                    .at(path.display())
                    .hint("train it first")
            };
            loop {
                let (_, latest) =
                    layout::saved_steps(path)?.into_iter().next().ok_or_else(unsaved)?;
                // A live run may just have replaced it.
                let found = Self::checkpoint(&latest);
                if found.is_ok() || latest.symlink_metadata().is_ok() {
                    return found;
                }
            }
        }
        if layout::is_checkpoint(path) {
            return Self::checkpoint(path);
        }
        if path.is_dir() {
            return Ok(Self::Folder(Folder::Local(path.to_owned())));
        }
        let is_half = path.extension().is_some_and(|ending| ending == "bin" || ending == "idx");
        if path.exists() && !is_half {
            return Ok(Self::File(path.to_owned()));
        }
        let prefix = if path.exists() { path.with_extension("") } else { path.to_owned() };
        let [bin, idx] = pair_of(&prefix);
        let absent = match (bin.exists(), idx.exists()) {
            (true, true) => return Ok(Self::Megatron(prefix)),
            (false, false) => {
                return Err(not_found(
                    path,
                    "name a file, a folder, a Megatron prefix, a run, or hf:ORG/REPO",
                )
                .into());
            }
            (true, false) => idx,
            (false, true) => bin,
        };
        Err(Problem::error(Code::MissingInput, "one file of this Megatron pair is missing")
            .at(absent.display())
            .hint("copy both the .bin and the .idx file")
            .into())
    }

    /// What to `find` a source by, for a plan in `folder`. An inline one has no place.
    pub fn recorded(source: &Source, folder: &Path) -> Option<PathBuf> {
        match source {
            Source::Hub { repository, commit, selection, .. } => {
                Some(format!("hf:{repository}@{commit}{selection}").into())
            }
            other => other.clone().path_mut().map(|path| folder.join(path)),
        }
    }

    fn checkpoint(folder: &Path) -> Result<Self> {
        Ok(Self::Checkpoint(Folder::Local(folder.to_owned()), layout::lease(folder)?))
    }

    pub fn path(&self) -> PathBuf {
        match self {
            Self::File(path) | Self::Megatron(path) => path.clone(),
            Self::Folder(folder) | Self::Checkpoint(folder, _) => folder.path(),
        }
    }

    /// The `kind` of a source here, in a request.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::File(_) => "file",
            Self::Folder(_) => "folder",
            Self::Checkpoint(..) => "run",
            Self::Megatron(_) => "megatron",
        }
    }

    /// The digest of its content. Of a folder, only the files in `used` count.
    pub(super) fn digest(
        &self,
        used: &[String],
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<String> {
        let of_file = |path: &Path| digest::of_file(path, cache, progress);
        match self {
            Self::File(file) => of_file(file),
            Self::Folder(folder) | Self::Checkpoint(folder, _) => {
                folder.digest(used, cache, progress)
            }
            Self::Megatron(prefix) => {
                let [bin, idx] = pair_of(prefix);
                Ok(digest::rolled_up([("bin", &*of_file(&bin)?), ("idx", &*of_file(&idx)?)]))
            }
        }
    }

    /// The folder that holds its files, and their names. A hub's files never change.
    pub(super) fn local_files(&self, used: &[String]) -> Option<(PathBuf, Vec<String>)> {
        let beside = |path: &Path, names| Some((files::parent(path).to_owned(), names));
        match self {
            Self::File(file) => beside(file, vec![files::name_of(file)]),
            Self::Megatron(prefix) => {
                beside(prefix, pair_of(prefix).map(|half| files::name_of(&half)).into())
            }
            Self::Folder(Folder::Hub(_)) => None,
            Self::Folder(_) | Self::Checkpoint(..) => Some((self.path(), used.to_vec())),
        }
    }

    /// The same place, by a path that holds from any folder. A linked file keeps its own name.
    pub fn absolute(&self) -> Result<Self> {
        let in_resolved_folder = |path: &Path| -> Result<PathBuf> {
            Ok(files::resolved(files::parent(path))?.join(path.file_name().unwrap_or_default()))
        };
        Ok(match self {
            Self::File(path) => Self::File(in_resolved_folder(path)?),
            Self::Folder(Folder::Hub(_)) => self.clone(),
            Self::Folder(folder) => Self::Folder(Folder::Local(files::resolved(&folder.path())?)),
            Self::Checkpoint(folder, lease) => {
                Self::Checkpoint(Folder::Local(files::resolved(&folder.path())?), lease.clone())
            }
            Self::Megatron(prefix) => Self::Megatron(in_resolved_folder(prefix)?),
        })
    }
}

/// `advice` is for a name that is like no other in its folder.
pub fn not_found(path: &Path, advice: &str) -> Problem {
    let siblings = files::children(files::parent(path)).unwrap_or_default();
    let siblings: Vec<_> = siblings.iter().map(|sibling| files::name_of(sibling)).collect();
    let hint = match nearest(&files::name_of(path), siblings.iter().map(String::as_str)) {
        Some(near) => format!("did you mean `{}`?", path.with_file_name(near).display()),
        None => advice.to_owned(),
    };
    Problem::error(Code::MissingInput, format!("`{}` does not exist", path.display())).hint(hint)
}

/// The `.bin` and `.idx` paths. A prefix may itself hold dots.
pub fn pair_of(prefix: &Path) -> [PathBuf; 2] {
    ["bin", "idx"].map(|ending| prefix.with_added_extension(ending))
}
