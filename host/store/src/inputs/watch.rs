//! Notices when files change after they were hashed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use recipec_schema::{Code, Problem, Problems, Result};

use crate::digest::{Stamp, is_settled};
use crate::files::IoContext;
use crate::{Progress, Silent};

/// How often a read is tried, of a file that is touched again and again and stays the same.
const TRIES: usize = 5;

/// The digest of all the files together.
type Hasher = dyn Fn(&[String], &dyn Progress) -> Result<String> + Send + Sync;

pub struct Watch {
    folder: PathBuf,
    /// Sorted.
    names: Vec<String>,
    hash: Box<Hasher>,
    digest: String,
    /// Whether a write just after the hashing could have left a file's times as they were.
    was_fresh: bool,
    seen: Mutex<Seen>,
}

/// The files, as they were when they last had the digest.
struct Seen {
    stamps: Vec<Option<Stamp>>,
    open: HashMap<usize, Arc<File>>,
}

impl std::fmt::Debug for Watch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Watch({})", self.folder.display())
    }
}

/// The error for a file that no longer is what was read.
pub fn changed(path: &Path) -> Problems {
    let what = if path.exists() { "has changed" } else { "has vanished" };
    Problem::error(Code::ChangedInput, format!("`{}` {what} while in use", path.display()))
        .hint("restore it and repeat the command: a run resumes where it stopped")
        .into()
}

impl Seen {
    fn now(folder: &Path, names: &[String]) -> Self {
        let stamps = names.iter().map(|name| Stamp::of(&folder.join(name))).collect();
        Self { stamps, open: HashMap::new() }
    }
}

impl Watch {
    /// Hashes the files.
    pub fn new(
        folder: PathBuf,
        mut names: Vec<String>,
        progress: &dyn Progress,
        hash: impl Fn(&[String], &dyn Progress) -> Result<String> + Send + Sync + 'static,
    ) -> Result<Self> {
        names.sort_unstable();
        let is_fresh =
            |name: &String| folder.join(name).metadata().is_ok_and(|it| !is_settled(&it));
        let was_fresh = names.iter().any(is_fresh);
        let seen = Seen::now(&folder, &names).into();
        let digest = hash(&names, progress)?;
        Ok(Self { folder, names, hash: Box::new(hash), digest, was_fresh, seen })
    }

    pub fn digest(&self) -> &str {
        &self.digest
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.names.iter().map(|name| self.folder.join(name))
    }

    pub fn covers(&self, name: &str) -> bool {
        self.number_of(name).is_some()
    }

    fn number_of(&self, name: &str) -> Option<usize> {
        self.names.binary_search_by(|known| known.as_str().cmp(name)).ok()
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_its_digest(&self) -> bool {
        (self.hash)(&self.names, &Silent).is_ok_and(|digest| digest == self.digest)
    }

    /// For after a long read, during which a file may even have been changed and restored.
    pub fn require_untouched(&self) -> Result<()> {
        let now = Seen::now(&self.folder, &self.names);
        let touched = self.seen().stamps.iter().zip(&now.stamps).position(|(old, new)| old != new);
        touched.map_or(Ok(()), |number| Err(changed(&self.folder.join(&self.names[number]))))
    }

    /// Likewise, and sure enough for what the cache keeps for good.
    pub fn require_intact(&self) -> Result<()> {
        self.require_untouched()?;
        match &self.names[..] {
            _ if !self.was_fresh || self.has_its_digest() => Ok(()),
            [name] => Err(changed(&self.folder.join(name))),
            _ => Err(changed(&self.folder)),
        }
    }

    /// What `read` gives, if the file had its content all the while. New times alone, as after
    /// `chmod`, only cost hashing again.
    pub fn reading<T>(&self, name: &str, read: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let path = self.folder.join(name);
        let number = self.number_of(name).ok_or_else(|| changed(&path))?;
        for _ in 0..TRIES {
            let before = self.seen().stamps[number];
            let (value, after) = (read(&path), Stamp::of(&path));
            if after == before {
                return value;
            }
            let mut seen = self.seen();
            if seen.stamps[number] == before {
                let now = Seen::now(&self.folder, &self.names);
                if after.is_none() || !self.has_its_digest() {
                    break;
                }
                *seen = now;
            }
        }
        Err(changed(&path))
    }

    /// For many small reads: the file stays open. A map of it would end the process if it shrank.
    pub fn read_at(&self, name: &str, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.reading(name, |path| {
            let file = match self.seen().open.entry(self.number_of(name).unwrap_or_default()) {
                Entry::Occupied(open) => open.get().clone(),
                Entry::Vacant(vacant) => {
                    vacant.insert(File::open(path).or_cannot("read", path)?.into()).clone()
                }
            };
            let mut bytes = vec![0; len];
            file.read_exact_at(&mut bytes, offset).or_cannot("read", path).map(|()| bytes)
        })
    }
}
