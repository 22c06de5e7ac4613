//! Saves the data that a recipe has made of its inputs, so that the plan only pins it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use recipec_plan::exchange::InlineFile;
use recipec_plan::{Code, Problem, Result};
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::{LinkPolicy, Location, Pinned};
use recipec_store::{Environment, digest, layout};

use crate::grants::Grant;

/// It goes beside a plan in `folder`, under its digest, so that no plan loses its own. It is as
/// private as what the recipe has read.
pub(crate) fn save(
    InlineFile { name, text, .. }: &InlineFile,
    grants: &[Arc<Grant>],
    folder: &Path,
    environment: Environment,
) -> Result<Pinned> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    if name.len() > 100 || !name.chars().all(is_plain) {
        let problem = Problem::error(Code::AccessDenied, "derived data has no plain file name");
        return Err(problem.hint("use ASCII letters and digits, as in clean.jsonl").into());
    }
    let folder = folder.join(layout::DERIVED);
    if folder.is_symlink() {
        let problem =
            Problem::error(Code::OutputInUse, "this is a link, so nothing is written into it");
        return Err(problem.at(folder.display()).hint("remove it").into());
    }
    std::fs::create_dir_all(&folder).or_cannot("write", &folder)?;
    let digest = digest::of_bytes(text.as_bytes());
    let path = folder.join(format!("{}-{name}", &digest[digest.len() - 16..]));
    if digest::of_file(&path, environment.cache, environment.progress).ok() != Some(digest) {
        let sources: Vec<PathBuf> = grants.iter().flat_map(|grant| grant.files_read()).collect();
        files::write_as_private_as(&path, text.as_bytes(), &sources)?;
    }
    Pinned::new(&Location::File(path), Vec::new(), &LinkPolicy::anywhere(), environment)
}
