//! What a path names.

use std::path::{Component, Path, PathBuf};

use recipec_plan::wording::nearest;
use recipec_plan::{Code, Problem, Result};

use super::Folder;
use crate::corpus::pair_of;
use crate::hub::Repository;
use crate::{files, layout};

#[derive(Clone, Debug)]
pub enum Location {
    File(PathBuf),
    Folder(Folder),
    /// One checkpoint of an earlier run.
    Checkpoint(Folder),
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
            let (_, latest) = layout::saved_steps(path)?.into_iter().next().ok_or_else(unsaved)?;
            return Ok(Self::Checkpoint(Folder::Local(latest)));
        }
        if path.is_dir() {
            let kind = if layout::is_checkpoint(path) { Self::Checkpoint } else { Self::Folder };
            return Ok(kind(Folder::Local(path.to_owned())));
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

    pub fn path(&self) -> PathBuf {
        match self {
            Self::File(path) | Self::Megatron(path) => path.clone(),
            Self::Folder(folder) | Self::Checkpoint(folder) => folder.path(),
        }
    }

    /// The `kind` of a source here, in a request.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::File(_) => "file",
            Self::Folder(_) => "folder",
            Self::Checkpoint(_) => "run",
            Self::Megatron(_) => "megatron",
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
            Self::Checkpoint(folder) => {
                Self::Checkpoint(Folder::Local(files::resolved(&folder.path())?))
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

/// Joins a name from a guest or a plan to a bound folder, unless it would lead outside.
/// Links in the folder are followed: the user made them.
pub fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if Path::new(name).components().all(stays) {
        return Ok(folder.join(name));
    }
    Err(Problem::error(Code::AccessDenied, format!("the path `{name}` leads outside its input"))
        .hint("use a path relative to the input's folder, without `..`")
        .into())
}
