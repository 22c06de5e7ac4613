//! Named files, on disk or on a hub.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use recipec_schema::Result;

use crate::files::inside;
use crate::files::{self, IoContext};
use crate::hub::Repository;
use crate::{Cache, Progress, digest};

#[derive(Clone, Debug)]
pub enum Folder {
    Local(PathBuf),
    Hub(Arc<Repository>),
}

impl Folder {
    /// Where its files are, or will be once downloaded.
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Local(path) => path.clone(),
            Self::Hub(repository) => repository.snapshot(),
        }
    }

    /// What messages call a file.
    pub fn describe(&self, file: &str) -> PathBuf {
        match self {
            Self::Local(path) => path.join(file),
            Self::Hub(repository) => Path::new(&format!("hf:{}", repository.name)).join(file),
        }
    }

    /// The sorted names in a subfolder. Names of folders end in `/`.
    pub fn entries(&self, path: &str) -> Result<Vec<String>> {
        let Self::Hub(repository) = self else {
            let name =
                |child: &PathBuf| files::name_of(child) + if child.is_dir() { "/" } else { "" };
            return Ok(files::children(&inside(&self.path(), path)?)?.iter().map(name).collect());
        };
        let prefix = if path.is_empty() {
            String::new()
        } else {
            format!("{}/", path.trim_end_matches('/'))
        };
        let child = |file: &String| {
            Some(file.strip_prefix(&prefix)?.split_inclusive('/').next()?.to_owned())
        };
        let mut names: Vec<_> = repository.files()?.iter().filter_map(child).collect();
        names.dedup();
        Ok(names)
    }

    /// The file on disk, downloaded if need be.
    pub fn local(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        match self {
            Self::Local(path) => inside(path, file),
            Self::Hub(repository) => repository.download(file, progress),
        }
    }

    fn remote(&self, file: &str) -> Result<Option<&Repository>> {
        Ok(match self {
            Self::Hub(repository) if repository.cached(file)?.is_none() => Some(repository),
            _ => None,
        })
    }

    pub fn size(&self, file: &str) -> Result<u64> {
        if let Some(repository) = self.remote(file)? {
            return repository.size(file);
        }
        let path = inside(&self.path(), file)?;
        Ok(path.metadata().or_cannot("read", &path)?.len())
    }

    /// Up to `len` bytes, without a download of the whole file.
    pub fn read_at(&self, file: &str, offset: u64, len: u64) -> Result<Vec<u8>> {
        let len = len.min(self.size(file)?.saturating_sub(offset));
        if let Some(repository) = self.remote(file)? {
            return repository.read_range(file, offset, len);
        }
        let path = inside(&self.path(), file)?;
        let mut bytes = vec![0; len as usize];
        File::open(&path)
            .and_then(|file| file.read_exact_at(&mut bytes, offset))
            .or_cannot("read", &path)?;
        Ok(bytes)
    }

    /// The digest of some files together. A hub's weights need no download for it.
    pub fn digest(
        &self,
        names: &[String],
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<String> {
        let of_file = |name: &String| match self {
            Self::Hub(repository) if let Some(digest) = repository.listed_digest(name)? => {
                Ok(digest)
            }
            _ => digest::of_file(&self.local(name, progress)?, cache, progress),
        };
        let digests = names.iter().map(of_file).collect::<Result<Vec<_>>>()?;
        Ok(digest::rolled_up(names.iter().zip(&digests).map(|(name, digest)| (&**name, &**digest))))
    }
}
