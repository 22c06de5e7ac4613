//! Content digests, remembered for large files.

use std::fs::{self, File, Metadata};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rayon::prelude::*;
use recipec_schema::{Code, Problem, Result};
use sha2::{Digest, Sha256};

use crate::files::{self, IoContext};
use crate::progress::Task;
use crate::{Area, Cache, Progress};

const PREFIX: &str = "sha256:";
/// Below this size, hashing is about as quick as looking up.
const REMEMBER_FROM_BYTES: u64 = 4 << 20;
/// A file this fresh could change again within the resolution of its time stamp.
const SETTLING_TIME: Duration = Duration::from_secs(2);

pub fn of_bytes(bytes: &[u8]) -> String {
    format!("{PREFIX}{:x}", Sha256::digest(bytes))
}

/// One digest for several named ones, in the order given.
pub fn rolled_up<'a>(parts: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let listing: String =
        parts.into_iter().map(|(name, digest)| format!("{digest}  {name}\0")).collect();
    of_bytes(listing.as_bytes())
}

pub fn of_file(path: &Path, cache: &Cache, progress: &dyn Progress) -> Result<String> {
    let metadata = fs::metadata(path).or_cannot("read", path)?;
    if !metadata.is_file() {
        let problem = Problem::error(Code::UnsupportedInput, "this is not a regular file");
        return Err(problem.at(path.display()).hint("save the data to a file first").into());
    }
    if metadata.len() < REMEMBER_FROM_BYTES {
        return of_file_uncached(path);
    }
    remembered(&state_of(&files::resolved(path)?, &metadata), is_settled(&metadata), cache, || {
        let task =
            Task::begin(progress, &format!("verifying {}", files::name_of(path)), metadata.len());
        hash(path, &|bytes| task.advance(bytes))
    })
}

/// The rolled-up digest of many small files, hashed in parallel and remembered as one.
pub fn of_many_files(
    folder: &Path,
    names: &[String],
    cache: &Cache,
    progress: &dyn Progress,
) -> Result<String> {
    let mut state = Sha256::new();
    let mut bytes = 0;
    let mut all_settled = true;
    for path in names.iter().map(|name| folder.join(name)) {
        let metadata = fs::metadata(&path).or_cannot("read", &path)?;
        state.update(state_of(&path, &metadata));
        bytes += metadata.len();
        all_settled &= is_settled(&metadata);
    }
    remembered(&format!("{:x}", state.finalize()), all_settled, cache, || {
        let task = Task::begin(progress, &format!("verifying {}", files::name_of(folder)), bytes);
        let digests =
            names.par_iter().map(|name| hash(&folder.join(name), &|bytes| task.advance(bytes)));
        let digests = digests.collect::<Result<Vec<_>>>()?;
        Ok(rolled_up(names.iter().zip(&digests).map(|(name, digest)| (&**name, &**digest))))
    })
}

fn remembered(
    state: &str,
    is_settled: bool,
    cache: &Cache,
    compute: impl FnOnce() -> Result<String>,
) -> Result<String> {
    if is_settled { cache.remembered(Area::Digests, state, compute) } else { compute() }
}

pub fn is_settled(metadata: &Metadata) -> bool {
    metadata
        .modified()
        .ok()
        .and_then(|time| time.elapsed().ok())
        .is_some_and(|age| age > SETTLING_TIME)
}

pub fn of_file_uncached(path: &Path) -> Result<String> {
    hash(path, &|_| {})
}

fn state_of(path: &Path, metadata: &Metadata) -> String {
    format!("{:?}", (path, Stamp::from(metadata)))
}

/// Changes whenever a file is written or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    len: u64,
    /// Of the last write, which tools that copy files can set, and of the last change.
    nanoseconds: [i64; 2],
}

impl Stamp {
    /// `None` if the file is gone.
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::from)
    }
}

impl From<&Metadata> for Stamp {
    fn from(file: &Metadata) -> Self {
        let times = [(file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec())];
        let nanoseconds =
            times.map(|(seconds, part)| seconds.wrapping_mul(1_000_000_000).wrapping_add(part));
        Self { len: file.len(), nanoseconds }
    }
}

/// Tells `advance` of the bytes as it reads them.
pub fn hash(path: &Path, advance: &dyn Fn(u64)) -> Result<String> {
    let mut reader = BufReader::with_capacity(1 << 18, File::open(path).or_cannot("read", path)?);
    let mut hasher = Sha256::new();
    loop {
        let piece = reader.fill_buf().or_cannot("read", path)?;
        let length = piece.len();
        if length == 0 {
            return Ok(format!("{PREFIX}{:x}", hasher.finalize()));
        }
        hasher.update(piece);
        reader.consume(length);
        advance(length as u64);
    }
}
