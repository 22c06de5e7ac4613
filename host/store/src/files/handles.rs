//! Open files that stand for more than their content: a lease, or a folder that may move.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;

/// For a file in a folder that someone else may have made. It is never reached through a link.
pub fn unlinked() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(OFlags::NOFOLLOW.bits().cast_signed());
    options
}

pub fn is_same_file(a: &Path, b: &Path) -> bool {
    a.metadata().is_ok_and(|a| is_at(&a, b))
}

/// Whether `path` leads to that file.
pub(crate) fn is_at(file: &Metadata, path: &Path) -> bool {
    path.metadata().is_ok_and(|there| (there.dev(), there.ino()) == (file.dev(), file.ino()))
}

/// Keeps other processes from removing the folder of a file, until it is dropped.
#[derive(Clone, Debug)]
pub struct Lease {
    _file: Arc<File>,
}

impl Lease {
    /// It fails if the file is gone, or was just being removed.
    pub fn take(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // Where a file system has no locks, reading still works.
        _ = file.lock_shared();
        match is_at(&file.metadata()?, path) {
            true => Ok(Self { _file: file.into() }),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Does `work` unless the file has a lease. None can be taken meanwhile.
    pub fn unless_taken<T>(path: &Path, work: impl FnOnce() -> T) -> Option<T> {
        // NFS locks only what is open for writing.
        let file = unlinked().read(true).write(true).open(path).or_else(|_| File::open(path));
        let is_free =
            |file: &File| !matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock));
        file.as_ref().map_or(true, is_free).then(work)
    }
}

/// A folder that is still found after it has been renamed, where the system has `/proc`.
pub struct OpenFolder {
    handle: File,
    path: PathBuf,
}

impl OpenFolder {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let handle = File::open(folder)?;
        let by_handle = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
        let path = if is_same_file(&by_handle, folder) { by_handle } else { folder.to_owned() };
        Ok(Self { handle, path })
    }

    /// It means nothing to another process.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its absolute path now, unless it has been removed.
    pub fn place(&self) -> Option<PathBuf> {
        let own = self.handle.metadata().ok()?;
        self.path.canonicalize().ok().filter(|place| is_at(&own, place))
    }
}
