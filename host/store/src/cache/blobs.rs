//! An entry that grows: many values by key, each of which only saves time.
//!
//! Each process appends to a file of its own, so that the cache stays quick to list. A record is a
//! key, a length, a checksum and the bytes.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use sha2::{Digest, Sha256};

use super::{Area, Cache, cache_key};
use crate::files::{self, Lease};

type Key = [u8; 32];
const HEADER_BYTES: u64 = 32 + 4 + 4;

pub struct Blobs {
    cache: Cache,
    folder: PathBuf,
    _lease: Lease,
    state: Mutex<State>,
}

struct State {
    known: HashMap<Key, Place>,
    /// This process's file, and its length.
    own: Option<(Arc<File>, u64)>,
    room: u64,
}

#[derive(Clone)]
struct Place {
    file: Arc<File>,
    start: u64,
    len: u32,
    checksum: u32,
}

/// Up to where a killed writer left off.
fn records_in(path: &Path) -> Option<Vec<(Key, Place)>> {
    let file = Arc::new(files::unlinked().read(true).open(path).ok()?);
    let (size, mut end) = (file.metadata().ok()?.len(), 0);
    let next = || {
        let mut header = [0; HEADER_BYTES as usize];
        file.read_exact_at(&mut header, end).ok()?;
        let (key, words) = header.split_first_chunk()?;
        let [len, checksum] = [0, 1].map(|word| u32::from_le_bytes(words.as_chunks().0[word]));
        let start = end + HEADER_BYTES;
        end = start + u64::from(len);
        (end <= size).then(|| (*key, Place { file: file.clone(), start, len, checksum }))
    };
    Some(std::iter::from_fn(next).collect())
}

impl Blobs {
    /// It adds no more than `most_bytes`, and one of so many `shares` of what the cache has left.
    pub fn open(
        cache: &Cache,
        area: Area,
        description: &str,
        (most_bytes, shares): (u64, u64),
    ) -> Option<Self> {
        let found =
            cache.entry(area, &cache_key(description), |_| Ok(()), |folder| Ok(folder.to_owned()));
        let (folder, _lease) = found.ok()?;
        let known =
            files::children(&folder).ok()?.into_iter().flat_map(|path| records_in(&path)).flatten();
        let used: u64 = cache.usage().ok()?.iter().map(|usage| usage.bytes).sum();
        let room = most_bytes.min(cache.limit.saturating_sub(used)) / shares;
        let state = Mutex::new(State { known: known.collect(), own: None, room });
        Some(Self { cache: cache.clone(), folder, _lease, state })
    }

    pub fn key<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Key {
        parts.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize().into()
    }

    pub fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let place =
            self.state.lock().unwrap_or_else(PoisonError::into_inner).known.get(key)?.clone();
        let mut bytes = vec![0; place.len as usize];
        place.file.read_exact_at(&mut bytes, place.start).ok()?;
        (crc32c::crc32c(&bytes) == place.checksum).then_some(bytes)
    }

    /// Without room, or with a failing disk, it does nothing.
    pub fn put(&self, key: Key, bytes: &[u8]) {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut append = || {
            let (len, checksum) = (u32::try_from(bytes.len()).ok()?, crc32c::crc32c(bytes));
            state.room = state.room.checked_sub(HEADER_BYTES + u64::from(len))?;
            if state.own.is_none() {
                let (file, _) = tempfile::Builder::new()
                    .prefix("part-")
                    .tempfile_in(&self.folder)
                    .ok()?
                    .keep()
                    .ok()?;
                _ = file.set_permissions(self.cache.file_permissions());
                state.own = Some((Arc::new(file), 0));
            }
            let (file, end) = state.own.as_mut()?;
            let record = [&key[..], &len.to_le_bytes(), &checksum.to_le_bytes(), bytes].concat();
            file.write_all_at(&record, *end).ok()?;
            state.known.insert(
                key,
                Place { file: file.clone(), start: *end + HEADER_BYTES, len, checksum },
            );
            *end += record.len() as u64;
            Some(())
        };
        append();
    }
}
