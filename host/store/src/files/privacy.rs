//! Files that quote others, and so must be closed to whoever cannot read those.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use recipec_schema::Result;

use super::{replace_file, resolved};

/// Which of the group and the others can read `source`, if they can reach `beside`. As mode bits.
fn readers(source: &Path, beside: &Path) -> u32 {
    let source = resolved(source).unwrap_or(source.to_owned());
    let own_part = source.ancestors().take_while(|place| !beside.starts_with(place));
    // Passing through a folder takes its `x` bit, which is two places below the `r` bit.
    let may_pass =
        |file: std::fs::Metadata| if file.is_dir() { file.mode() << 2 } else { file.mode() };
    own_part.flat_map(Path::metadata).map(may_pass).fold(0o044, |readers, mode| readers & mode)
}

/// Replaces `path` in one step, with a file that is as private as the most private of `sources`.
pub fn write_as_private_as(path: &Path, bytes: &[u8], sources: &[PathBuf]) -> Result<()> {
    let place = resolved(super::parent(path))?;
    let readers = sources.iter().fold(0o044, |all, source| all & readers(source, &place));
    let write = |file: &mut std::fs::File| {
        let mode = file.metadata()?.mode() & (0o700 | readers | readers >> 1);
        // Some file systems have no modes.
        _ = file.set_permissions(Permissions::from_mode(mode));
        file.write_all(bytes)
    };
    replace_file(path, write).map(drop)
}
