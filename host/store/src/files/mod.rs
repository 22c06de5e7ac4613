//! File operations that name their path when they fail.

mod atomic;
mod handles;
mod privacy;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use recipec_schema::wording::byte_size;
use recipec_schema::{Code, Problem, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::atomic::*;
pub use self::handles::*;
pub use self::privacy::write_as_private_as;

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
    // SAFETY: the map is read-only, and only the cache's files are mapped, which recipec never
    // changes in place.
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

/// Reads a JSON file of the cache.
pub fn read_value<T: DeserializeOwned>(path: &Path) -> Result<T> {
    fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).or_cannot("read", path)
}

pub fn write_value(path: &Path, value: &impl Serialize) -> Result<()> {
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

/// Joins a name from a guest or a plan to a bound folder, unless it would lead outside.
/// Links are a matter for the `LinkPolicy`.
pub fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if Path::new(name).components().all(stays) {
        return Ok(folder.join(name));
    }
    Err(Problem::error(Code::AccessDenied, format!("the path `{name}` leads outside its input"))
        .hint("use a path relative to the input's folder, without `..`")
        .into())
}
