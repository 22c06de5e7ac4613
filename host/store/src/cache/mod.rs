//! The cache folder, which many processes may use at once.

mod access;
mod blobs;
mod eviction;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use recipec_schema::wording::parse_byte_size;
use recipec_schema::{Code, Problem, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

pub use self::blobs::Blobs;
pub use self::eviction::Usage;
use crate::files::{self, IoContext, Lease};

const USUAL_LIMIT: u64 = 50 << 30;
/// In each entry's folder. Its readers hold a lease on it, and its time is that of the last use.
const LEASE: &str = "lease";
const LOCKS: &str = "locks";
const STAGING: &str = "staging";

/// A kind of entry, and its folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Tokens,
    Lines,
    Tables,
    Conversations,
    Scans,
    Indexes,
    Digests,
    Descriptions,
    Comparisons,
    Features,
}

impl Area {
    const ALL: [Self; 10] = [
        Self::Tokens,
        Self::Lines,
        Self::Tables,
        Self::Conversations,
        Self::Scans,
        Self::Indexes,
        Self::Digests,
        Self::Descriptions,
        Self::Comparisons,
        Self::Features,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
    limit: u64,
}

/// Its file goes with it, so that none pile up.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// A file name that stands for everything in `description`.
pub fn cache_key(description: &str) -> String {
    format!("{:x}", Sha256::digest(description))
}

impl Cache {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), limit: USUAL_LIMIT }
    }

    /// `RECIPEC_CACHE`, or else the user's cache folder, within `RECIPEC_CACHE_LIMIT`.
    pub fn from_environment() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let usual = || Some(dirs::cache_dir()?.join("recipec"));
        let root = variable("RECIPEC_CACHE").map(PathBuf::from).or_else(usual).ok_or(
            Problem::error(Code::Io, "there is no cache folder").hint("set RECIPEC_CACHE"),
        )?;
        let limit = variable("RECIPEC_CACHE_LIMIT").map(|text| {
            let bytes = text.to_str().and_then(parse_byte_size).map(|bytes| bytes as u64);
            bytes.ok_or_else(|| {
                Problem::error(Code::InvalidValue, format!("{text:?} is not a size"))
                    .at("RECIPEC_CACHE_LIMIT")
                    .hint("write a number and a unit, as in 200GB")
            })
        });
        Ok(Self { root, limit: limit.transpose()?.unwrap_or(USUAL_LIMIT) })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// `take` waits for the lock called `key`, or tries to get it.
    fn lock(&self, key: &str, take: impl Fn(&File) -> io::Result<()>) -> Result<Lock> {
        let path = self.folder(LOCKS)?.join(key);
        loop {
            let attempt = || {
                let file = files::unlinked().write(true).create(true).open(&path)?;
                // Only its owner may, and has.
                _ = file.set_permissions(self.file_permissions());
                take(&file)?;
                Ok(files::is_at(&file.metadata()?, &path).then_some(file))
            };
            if let Some(file) = attempt().map_err(|error: io::Error| self.unwritable(error))? {
                return Ok(Lock { path, _file: file });
            }
        }
    }

    /// Opens the folder of an entry, which `produce` fills if it is absent or `open` rejects it.
    /// One process produces it while the others wait.
    pub fn entry<T>(
        &self,
        area: Area,
        key: &str,
        produce: impl FnOnce(&Path) -> Result<()>,
        open: impl Fn(&Path) -> Result<T>,
    ) -> Result<(T, Lease)> {
        let entry = self.folder(&area.name())?.join(key);
        let reuse = || {
            let lease = Lease::take(&entry.join(LEASE)).ok().filter(|_| !entry.is_symlink())?;
            let opened = open(&entry).ok()?;
            mark_as_used(&entry.join(LEASE));
            Some((opened, lease))
        };
        if let Some(found) = reuse() {
            return Ok(found);
        }
        let _lock = self.lock(key, File::lock)?;
        if let Some(found) = reuse() {
            return Ok(found);
        }
        if entry.symlink_metadata().is_ok() {
            files::remove_folder_atomically(&entry)?;
        }
        let lease = self.place(&entry, key, produce)?;
        Ok((open(&entry)?, lease))
    }

    /// The caller holds the key's lock, and so may clear a killed predecessor's work.
    fn place(
        &self,
        entry: &Path,
        key: &str,
        produce: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Lease> {
        let staging = self.folder(STAGING)?.join(key);
        _ = fs::remove_dir_all(&staging);
        let place = || {
            self.create_folder(&staging).or_cannot("write", &staging)?;
            produce(&staging)?;
            let seal = || {
                File::create_new(staging.join(LEASE))?;
                for child in fs::read_dir(&staging)? {
                    let file = File::open(child?.path())?;
                    _ = file.set_permissions(self.file_permissions());
                    file.sync_all()?;
                }
                let lease = Lease::take(&staging.join(LEASE))?;
                fs::rename(&staging, entry).map(|()| lease)
            };
            seal().or_cannot("write", entry)
        };
        place().inspect_err(|_| _ = fs::remove_dir_all(&staging))
    }

    /// A small value that `remember` was given for this description.
    pub fn recall<T: DeserializeOwned>(&self, area: Area, description: &str) -> Option<T> {
        let path = self.folder(&area.name()).ok()?.join(cache_key(description));
        let mut text = String::new();
        files::unlinked().read(true).open(&path).ok()?.read_to_string(&mut text).ok()?;
        mark_as_used(&path);
        serde_json::from_str(&text).ok()
    }

    /// It only saves time, so a read-only cache is no failure.
    pub fn remember(&self, area: Area, description: &str, value: &impl Serialize) {
        let Ok(folder) = self.folder(&area.name()) else { return };
        _ = files::replace_file(&folder.join(cache_key(description)), |file| {
            _ = file.set_permissions(self.file_permissions());
            file.write_all(&serde_json::to_vec(value)?)
        });
    }

    /// Processes that start together wait here for one of them to compute it.
    pub fn remembered<T: Serialize + DeserializeOwned>(
        &self,
        area: Area,
        description: &str,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(value) = self.recall(area, description) {
            return Ok(value);
        }
        let _lock = self.lock(&cache_key(description), File::lock);
        match self.recall(area, description) {
            Some(value) => Ok(value),
            None => compute().inspect(|value| self.remember(area, description, value)),
        }
    }
}

/// Only a file's owner may set a given time, and whoever can write to it the present one.
fn mark_as_used(path: &Path) {
    use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    _ = utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW);
}
