//! What the cache holds, and removing what no process is using.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use recipec_schema::Result;

use super::{Area, Cache, LEASE, STAGING};
use crate::files::{self, IoContext, Lease};

pub struct Usage {
    pub area: Area,
    pub entries: u64,
    pub bytes: u64,
}

struct Entry {
    area: Area,
    path: PathBuf,
    bytes: u64,
    last_use: Option<SystemTime>,
}

impl Entry {
    fn at(area: Area, path: PathBuf) -> Self {
        let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
        let (parts, dated) = match is_folder {
            true => (files::children(&path).unwrap_or_default(), path.join(LEASE)),
            false => (vec![path.clone()], path.clone()),
        };
        let bytes = parts.iter().flat_map(fs::symlink_metadata).map(|part| part.len()).sum();
        let last_use = dated.symlink_metadata().and_then(|file| file.modified()).ok();
        Self { area, path, bytes, last_use }
    }

    /// Whether it is gone. One in use stays.
    fn evict(&self) -> Result<bool> {
        let remove = || match self.path.symlink_metadata() {
            Ok(found) if found.is_dir() => files::remove_folder_atomically(&self.path),
            Ok(_) => fs::remove_file(&self.path).or_cannot("remove", &self.path),
            Err(_) => Ok(()),
        };
        Ok(Lease::unless_taken(&self.path.join(LEASE), remove).transpose()?.is_some())
    }
}

/// `RECIPEC_CACHE` may name a folder that holds other things too.
fn is_key(path: &Path) -> bool {
    let name = files::name_of(path);
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Cache {
    fn keyed_in(&self, name: &str) -> Result<Vec<PathBuf>> {
        if !self.root.join(name).exists() {
            return Ok(Vec::new());
        }
        let mut children = files::children(&self.folder(name)?)?;
        children.retain(|child| is_key(child));
        Ok(children)
    }

    /// The longest unused first.
    fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for area in Area::ALL {
            let paths = self.keyed_in(&area.name())?;
            entries.extend(paths.into_iter().map(|path| Entry::at(area, path)));
        }
        entries.sort_by_key(|entry| entry.last_use);
        Ok(entries)
    }

    pub fn usage(&self) -> Result<Vec<Usage>> {
        let entries = self.entries()?;
        let usage = |area| {
            let own = || entries.iter().filter(|entry| entry.area == area);
            Usage { area, entries: own().count() as u64, bytes: own().map(|it| it.bytes).sum() }
        };
        Ok(Area::ALL.map(usage).into())
    }

    /// Evicts until the cache is within its limit, or all that is left is in use.
    pub fn trim(&self) {
        // What cannot be removed does not keep a command from working.
        _ = self.remove_abandoned();
        let entries = self.entries().unwrap_or_default();
        let mut bytes: u64 = entries.iter().map(|entry| entry.bytes).sum();
        for entry in entries {
            if bytes > self.limit && entry.evict().unwrap_or(false) {
                bytes -= entry.bytes;
            }
        }
    }

    /// Returns what is in use, which stays.
    pub fn clear(&self) -> Result<Vec<Usage>> {
        self.remove_abandoned()?;
        self.entries()?.iter().try_for_each(|entry| entry.evict().map(drop))?;
        self.usage()
    }

    /// What killed processes were producing.
    fn remove_abandoned(&self) -> Result<()> {
        for path in self.keyed_in(STAGING)? {
            if let Ok(_lock) = self.lock(&files::name_of(&path), |file| Ok(file.try_lock()?)) {
                _ = fs::remove_dir_all(path);
            }
        }
        Ok(())
    }
}
