//! File operations that name their path when they fail, and writes that are all or nothing.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use recipec_plan::wording::byte_size;
use recipec_plan::{Code, Problem, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

/// Starts the name of everything that is not yet complete.
pub const TEMPORARY_PREFIX: &str = ".tmp-";

pub trait IoContext<T> {
    /// `verb` completes "cannot … this", as in `"read"`.
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let hint = match error.kind() {
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                    "check its permissions"
                }
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some disk space",
                ErrorKind::FileTooLarge => {
                    "raise `ulimit -f`, or use a file system for large files"
                }
                ErrorKind::IsADirectory => "name a file, not a folder",
                ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::UnexpectedEof => {
                    "it is damaged, or not the kind of file that is needed here"
                }
                _ => "check the path",
            };
            let problem = Problem::error(Code::Io, format!("cannot {verb}: {error}"));
            problem.at(path.display()).hint(hint).into()
        })
    }
}

/// At most `count` bytes of a file.
pub fn read_start(path: &Path, count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(count).read_to_end(&mut bytes))
        .or_cannot("read", path)?;
    Ok(bytes)
}

/// A whole file, unless it is larger than `limit` bytes.
pub fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let bytes = read_start(path, limit + 1)?;
    if bytes.len() as u64 > limit {
        let message = format!("the file is larger than the limit of {}", byte_size(limit as f64));
        let problem = Problem::error(Code::TooLarge, message).at(path.display());
        return Err(problem.hint("check that it is the file you meant").into());
    }
    Ok(bytes)
}

#[allow(unsafe_code)]
pub fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).or_cannot("read", path)?;
    // SAFETY: the map is read-only, and recipec never rewrites a file in place. As for every
    // reader of mapped data, another program must not cut the file short while it is in use.
    unsafe { Mmap::map(&file) }.or_cannot("read", path)
}

/// The folder that holds `path`.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The sorted entries of a folder.
pub fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).or_cannot("list", folder)?;
    let paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths = paths.or_cannot("list", folder)?;
    paths.sort();
    Ok(paths)
}

/// The relative names of the files at any depth that are not hidden, in order.
pub(crate) fn names_below(root: &Path) -> Result<Vec<String>> {
    let (mut names, mut waiting) = (Vec::new(), vec![root.to_owned()]);
    // A link to a parent would lead round in circles.
    let mut visited = BTreeSet::new();
    while let Some(path) = waiting.pop() {
        if !path.is_dir() {
            names.push(path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned());
        } else if visited.insert(resolved(&path)?) {
            waiting.extend(
                children(&path)?.into_iter().rev().filter(|child| !name_of(child).starts_with('.')),
            );
        }
    }
    Ok(names)
}

/// Reads a JSON file of the cache.
pub fn read_value<T: DeserializeOwned>(path: &Path) -> Result<T> {
    fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).or_cannot("read", path)
}

pub(crate) fn write_value(path: &Path, value: &impl Serialize) -> Result<()> {
    serde_json::to_vec(value)
        .map_err(io::Error::from)
        .and_then(|bytes| fs::write(path, bytes))
        .or_cannot("write", path)
}

/// The last part of a path, for messages and comparisons.
pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// An absolute path without links or `..`, for a place that need not exist yet.
pub fn resolved(path: &Path) -> Result<PathBuf> {
    match (path.canonicalize(), path.file_name()) {
        (Err(_), Some(name)) => Ok(resolved(parent(path))?.join(name)),
        (found, _) => found.or_cannot("find", path),
    }
}

/// Replaces `path` in one step. A failure leaves what was there.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        fs::create_dir_all(parent(path))?;
        let mut file = temporary(0o666).tempfile_in(parent(path))?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().or_cannot("write", path)
}

/// Refuses a place that is anything but absent or an empty folder.
pub fn require_vacant(path: &Path) -> Result<()> {
    if path.exists() && !(path.is_dir() && children(path)?.is_empty()) {
        let problem = Problem::error(Code::OutputInUse, "this exists already, and is not replaced");
        return Err(problem.at(path.display()).hint("name a new or empty folder").into());
    }
    Ok(())
}

/// Fills a temporary folder, flushes it to disk, and only then gives it the name `path`.
pub fn create_folder_atomically(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder: TempDir = fs::create_dir_all(parent(path))
        .and_then(|()| temporary(0o777).tempdir_in(parent(path)))
        .or_cannot("write", path)?;
    fill(folder.path())?;
    let sync =
        |path: &Path| File::open(path).and_then(|file| file.sync_all()).or_cannot("write", path);
    children(folder.path())?.iter().try_for_each(|file| sync(file))?;
    sync(folder.path())?;
    fs::rename(folder.path(), path).or_cannot("write", path)?;
    let _ = folder.keep();
    sync(parent(path))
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

/// `mode` is narrowed by the umask, as for any new file.
fn temporary(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(TEMPORARY_PREFIX).permissions(Permissions::from_mode(mode));
    builder
}
