//! The cache folder, which many processes may share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use recipec_plan::{Code, Problem, Result};

use crate::files::{self, IoContext};

#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// `RECIPEC_CACHE`, or else the user's cache folder.
    pub fn from_environment() -> Result<Self> {
        let chosen = std::env::var_os("RECIPEC_CACHE").filter(|path| !path.is_empty());
        let root = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("recipec")));
        let problem =
            Problem::error(Code::Io, "there is no cache folder").hint("set RECIPEC_CACHE");
        Ok(Self::at(root.ok_or(problem)?))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Waits until no other process holds the lock called `key`.
    pub(crate) fn lock(&self, key: &str) -> Result<File> {
        let path = self.root.join("locks").join(key);
        let lock = fs::create_dir_all(files::parent(&path)).and_then(|()| File::create(&path));
        lock.and_then(|lock| lock.lock().map(|()| lock)).map_err(|error| {
            Problem::error(Code::Io, format!("cannot write to the cache: {error}"))
                .at(self.root.display())
                .hint("set RECIPEC_CACHE to a folder that you can write to")
                .into()
        })
    }

    /// Opens the folder of an entry, which `produce` fills if it is absent or `open` rejects it.
    /// One process produces it while the others wait.
    pub(crate) fn entry<T>(
        &self,
        area: &str,
        key: &str,
        produce: impl FnOnce(&Path) -> Result<()>,
        open: impl Fn(&Path) -> Result<T>,
    ) -> Result<T> {
        let entry = self.root.join(area).join(key);
        if let Ok(opened) = open(&entry) {
            return Ok(opened);
        }
        let _lock = self.lock(key)?;
        if let Ok(opened) = open(&entry) {
            return Ok(opened);
        }
        if entry.exists() {
            files::remove_folder_atomically(&entry)?;
        }
        // A staging folder for each key lets the lock's holder clear a killed predecessor's work.
        let staging = self.root.join("staging").join(key);
        let _ = fs::remove_dir_all(&staging);
        let staged = staging.join("entry");
        let placed = files::create_folder_atomically(&staged, produce).and_then(|()| {
            fs::create_dir_all(files::parent(&entry))
                .and_then(|()| fs::rename(&staged, &entry))
                .or_cannot("write", &entry)
        });
        let _ = fs::remove_dir(&staging);
        placed.and_then(|()| open(&entry))
    }
}
