//! Writes that are all or nothing, whenever the process is killed.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use recipec_schema::{Code, Problem, Result};
use tempfile::TempDir;

use super::{IoContext, children, name_of, parent};

/// Starts the name of everything that is not yet complete, and of nothing that a user would make.
pub const TEMPORARY_PREFIX: &str = ".recipec-tmp-";

/// Replaces `path` in one step. A failure leaves what was there.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_file(path, |file| file.write_all(bytes)).map(drop)
}

/// Likewise, with what `fill` writes. The file stays open, at its end, and keeps its permissions.
pub fn replace_file(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<File> {
    let write = || {
        fs::create_dir_all(parent(path))?;
        let mut file = temporary(0o666).tempfile_in(parent(path))?;
        if let Some(old) = path.symlink_metadata().ok().filter(fs::Metadata::is_file) {
            // Some file systems have no modes.
            _ = file.as_file().set_permissions(Permissions::from_mode(old.mode() & 0o666));
        }
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        Ok(file.persist(path)?)
    };
    write().or_cannot("write", path)
}

/// Refuses a place that is anything but absent or an empty folder.
pub fn require_vacant(path: &Path) -> Result<()> {
    remove_abandoned(path);
    if path.exists() && !(path.is_dir() && children(path)?.is_empty()) {
        let problem = Problem::error(Code::OutputInUse, "this exists already, and is not replaced");
        return Err(problem.at(path.display()).hint("name a new or empty folder").into());
    }
    Ok(())
}

/// Fills a temporary folder, flushes it to disk, and only then gives it the name `path`. An empty
/// folder that is there stays, and gets the files: it may be a mount point, or the user's own place.
pub fn create_folder_atomically(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_there = children(path).is_ok_and(|children| children.is_empty());
    let home = if is_there { path } else { parent(path) };
    let folder: TempDir = fs::create_dir_all(home)
        .and_then(|()| temporary(0o777).tempdir_in(home))
        .or_cannot("write", path)?;
    // It tells `remove_abandoned` that this process lives.
    let _lock = File::open(folder.path()).inspect(|folder| _ = folder.try_lock());
    fill(folder.path())?;
    let sync =
        |path: &Path| File::open(path).and_then(|file| file.sync_all()).or_cannot("write", path);
    let files = children(folder.path())?;
    files.iter().try_for_each(|file| sync(file))?;
    if is_there {
        let move_up = |file: &PathBuf| fs::rename(file, path.join(name_of(file)));
        files.iter().try_for_each(move_up).or_cannot("write", path)?;
    } else {
        sync(folder.path())?;
        fs::rename(folder.path(), path).or_cannot("write", path)?;
        _ = folder.keep();
    }
    sync(home)
}

/// Removes a folder so that no half of it is ever seen under its name.
pub fn remove_folder_atomically(path: &Path) -> Result<()> {
    let remove = || {
        let bin = temporary(0o700).tempdir_in(parent(path))?;
        fs::rename(path, bin.path().join("removed"))?;
        bin.close()
    };
    remove().or_cannot("remove", path)
}

/// Removes what a killed process left half-written. The caller must hold the folder's lock.
pub fn remove_temporaries(folder: &Path) -> Result<()> {
    for path in children(folder)?.iter().filter(|path| name_of(path).starts_with(TEMPORARY_PREFIX))
    {
        let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        removed.or_cannot("remove", path)?;
    }
    Ok(())
}

/// Removes the folders that killed processes were filling, as far as it can.
pub fn remove_abandoned(folder: &Path) {
    for path in children(folder).unwrap_or_default() {
        let is_unlocked = || File::open(&path).is_ok_and(|folder| folder.try_lock().is_ok());
        // An empty one may be just about to be locked.
        let is_begun = || children(&path).is_ok_and(|files| !files.is_empty());
        if name_of(&path).starts_with(TEMPORARY_PREFIX) && is_begun() && is_unlocked() {
            _ = fs::remove_dir_all(&path);
        }
    }
}

/// `mode` is narrowed by the umask, as for any new file.
fn temporary(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX).permissions(Permissions::from_mode(mode));
    builder
}
