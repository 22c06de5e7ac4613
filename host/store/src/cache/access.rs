//! Who may use the cache. It holds the data's own words, so it is its owner's alone unless shared.

use std::fmt::Display;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use recipec_schema::{Code, Problem, Problems, Result};

use super::{Area, Cache, LOCKS, STAGING};
use crate::files::{self, IoContext};

/// A file that opens the cache to its folder's group.
const SHARED: &str = "shared-with-group";
const PRIVATE_FOLDER: u32 = 0o700;
/// With the bit that hands the group on to what is made inside.
const SHARED_FOLDER: u32 = 0o2770;

impl Cache {
    /// In a folder such as `/tmp` anyone could leave the mark, so only its owner's counts.
    pub fn is_shared(&self) -> bool {
        let (root, mark) = (self.root.metadata(), self.root.join(SHARED).symlink_metadata());
        root.is_ok_and(|root| mark.is_ok_and(|mark| mark.uid() == root.uid()))
    }

    /// Opens the cache to its folder's group. What it held was private, and is removed first.
    pub fn share(&self) -> Result<()> {
        if self.is_shared() {
            return Ok(());
        }
        let own = Vec::from_iter(
            Area::ALL.map(Area::name).into_iter().chain([LOCKS, STAGING].map(Into::into)),
        );
        let is_foreign = |name: &String| !own.contains(name) && !name.starts_with("components-");
        let children = files::children(&self.root).unwrap_or_default();
        if let Some(name) = children.iter().map(|child| files::name_of(child)).find(is_foreign) {
            let problem = Problem::error(
                Code::OutputInUse,
                format!("`{name}` is no part of the cache, and would be shared too"),
            );
            return Err(problem
                .at(self.root.display())
                .hint("set RECIPEC_CACHE to a folder of its own")
                .into());
        }
        if self.clear()?.iter().any(|usage| usage.entries > 0) {
            let problem = Problem::error(Code::OutputInUse, "a command is using this cache");
            return Err(problem.at(self.root.display()).hint("wait for it to end").into());
        }
        for name in own {
            let folder = self.folder(&name)?;
            let group = self.root.metadata().or_cannot("read", &self.root)?.gid();
            std::os::unix::fs::chown(&folder, None, Some(group))
                .and_then(|()| set_mode(&folder, SHARED_FOLDER))
                .or_cannot("share", &folder)?;
        }
        let root = self.root.metadata();
        root.and_then(|root| set_mode(&self.root, root.mode() | SHARED_FOLDER))
            .or_cannot("share", &self.root)?;
        let text =
            b"With this file here, recipec opens all that it caches to this folder's group.\n";
        files::write_atomically(&self.root.join(SHARED), text)
    }

    pub(super) fn file_permissions(&self) -> Permissions {
        Permissions::from_mode(if self.is_shared() { 0o660 } else { 0o600 })
    }

    pub(super) fn create_folder(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(PRIVATE_FOLDER).create(path)?;
        if self.is_shared() { set_mode(path, SHARED_FOLDER) } else { Ok(()) }
    }

    /// A folder of the cache, which is made if need be. It is no link, and nobody else's.
    pub(super) fn folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.join(name);
        let find = || {
            if folder.symlink_metadata().is_err() {
                DirBuilder::new().recursive(true).mode(PRIVATE_FOLDER).create(&self.root)?;
                match self.create_folder(&folder) {
                    Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
            folder.symlink_metadata()
        };
        let found = find().map_err(|error| self.unwritable(error))?;
        if !found.is_dir() {
            return Err(self.unwritable(format!("`{name}` in it is a link or a file")));
        }
        if self.is_shared() {
            return Ok(folder);
        }
        if found.uid() != rustix::process::geteuid().as_raw() {
            let hint = "set RECIPEC_CACHE to a folder of your own, or have its owner run `recipec cache share`";
            let problem = Problem::error(Code::Io, "the cache belongs to another user");
            return Err(problem.at(folder.display()).hint(hint).into());
        }
        if found.mode() & 0o077 != 0 {
            // Some file systems have no modes.
            _ = set_mode(&folder, PRIVATE_FOLDER);
        }
        Ok(folder)
    }

    pub(super) fn unwritable(&self, cause: impl Display) -> Problems {
        Problem::error(Code::Io, format!("cannot write to the cache: {cause}"))
            .at(self.root.display())
            .hint("set RECIPEC_CACHE to a folder that you can write to")
            .into()
    }
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}
