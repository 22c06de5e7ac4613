//! Where the links in a bound folder may lead. A stranger's archive can hold one to anywhere.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use recipec_schema::{Code, Problem, Result};

use super::not_found;
use crate::{files, hub};

#[derive(Clone, Debug)]
pub struct LinkPolicy {
    /// Without links of their own.
    allowed: Vec<PathBuf>,
}

impl LinkPolicy {
    /// Besides the bound folder itself and the hub's cache.
    pub fn allowing(folders: &[PathBuf]) -> Result<Self> {
        let resolve = |folder: &PathBuf| {
            folder.canonicalize().map_err(|_| not_found(folder, "name a folder").at("--allow-read"))
        };
        let mut allowed = folders.iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        allowed.extend(hub::cache_folder().canonicalize());
        Ok(Self { allowed })
    }

    /// For what a stored plan pins: it can only be the content that the plan's author had.
    pub fn anywhere() -> Self {
        Self { allowed: vec!["/".into()] }
    }

    /// Refuses the first of `names` that leads elsewhere. What does not exist leads nowhere.
    pub fn check(&self, folder: &Path, names: &[impl AsRef<str>]) -> Result<()> {
        let Ok(root) = folder.canonicalize() else { return Ok(()) };
        let blobs = blobs_of_snapshot(&root);
        let is_allowed = |target: &Path| {
            self.allowed
                .iter()
                .chain(&blobs)
                .chain([&root])
                .any(|folder| target.starts_with(folder))
        };
        // A million pictures lie in a few folders.
        let mut parents = HashMap::new();
        for name in names.iter().map(AsRef::as_ref) {
            let path = root.join(name);
            let target = match (path.is_symlink(), Path::new(name).file_name()) {
                (false, Some(base)) => {
                    let parent = files::parent(&path);
                    let found =
                        parents.entry(parent.to_owned()).or_insert_with(|| parent.canonicalize());
                    found.as_ref().ok().map(|parent| parent.join(base))
                }
                _ => path.canonicalize().ok(),
            };
            if let Some(target) = target.filter(|target| !is_allowed(target)) {
                return Err(leaving(&folder.join(name), &target).into());
            }
        }
        Ok(())
    }
}

/// Where the files of a snapshot really lie, in any cache of the hub's layout.
fn blobs_of_snapshot(folder: &Path) -> Vec<PathBuf> {
    let snapshots = folder.ancestors().skip(1).filter(|folder| folder.ends_with("snapshots"));
    let mut repositories = snapshots.map(files::parent);
    let repository = repositories.find(|folder| files::name_of(folder).contains("s--"));
    repository.iter().flat_map(|own| [own, files::parent(own)]).map(|it| it.join("blobs")).collect()
}

fn leaving(link: &Path, target: &Path) -> Problem {
    let message = format!("a link leads out of the bound folder, to `{}`", target.display());
    let folder = if target.is_dir() { target } else { files::parent(target) };
    let hint =
        format!("remove the link; or, if you made it, add `--allow-read {}`", folder.display());
    Problem::error(Code::AccessDenied, message).at(link.display()).hint(hint)
}
