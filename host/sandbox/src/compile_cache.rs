//! The cache of compiled components. It holds native code, so only its user may write to it.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use recipec_plan::{Code, Problem};
use wasmtime::{Cache, CacheConfig};

pub(crate) fn open(root: &Path) -> Result<Cache, Problem> {
    let open = || {
        let mut config = CacheConfig::new();
        config.with_directory(private_folder(root)?);
        Cache::new(config).map_err(|error| io::Error::other(format!("{error:#}")))
    };
    open().map_err(|error| {
        Problem::warning(Code::Io, format!("compiled components are not cached: {error}"))
            .at(root.display())
            .hint("set RECIPEC_CACHE to a folder that you can write to")
    })
}

/// This user's folder within the cache. wasmtime keeps it to 512 MB.
pub fn compiled_components(root: &Path) -> PathBuf {
    root.join(format!("components-{}", rustix::process::geteuid().as_raw()))
}

fn private_folder(root: &Path) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = compiled_components(&std::path::absolute(root)?);
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let metadata = folder.symlink_metadata()?;
    if metadata.uid() != user || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!("others can write to {}", folder.display())));
    }
    Ok(folder)
}
