//! Which files of a folder are its corpus.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result};

use crate::files;
use crate::inputs::Location;
use crate::text::Layout;

/// The sorted relative names of the text, JSON and Megatron files at any depth. Hidden files are
/// left out, and any others with a warning.
pub fn corpus_files(folder: &Path, problems: &mut Problems) -> Result<Vec<String>> {
    let (mut used, mut others) = (Vec::new(), Vec::new());
    for path in files_below(folder, &mut BTreeSet::new())? {
        let name = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy().into_owned();
        let is_half = name.ends_with(".bin") || name.ends_with(".idx");
        if is_half {
            Location::find(&path)?;
        }
        if is_half || Layout::of_name(&name).is_some() { &mut used } else { &mut others }
            .push(name);
    }
    let hint = "a folder's corpus is its .txt, .md, .jsonl and .json files, gzipped or not, and its \
                .bin and .idx pairs; bind any other text file by name";
    if used.is_empty() {
        let problem = Problem::error(Code::EmptyData, "the folder holds no corpus");
        return Err(problem.at(folder.display()).hint(hint).into());
    }
    if !others.is_empty() {
        let problem =
            Problem::warning(Code::SkippedFiles, format!("not read: {}", listed(&others)));
        problems.push(problem.at(folder.display()).hint(hint));
    }
    Ok(used)
}

/// `visited` stops a link to a parent from leading round in circles.
fn files_below(folder: &Path, visited: &mut BTreeSet<PathBuf>) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    if visited.insert(files::resolved(folder)?) {
        for path in files::children(folder)? {
            match path.is_dir() {
                _ if files::name_of(&path).starts_with('.') => {}
                true => found.extend(files_below(&path, visited)?),
                false => found.push(path),
            }
        }
    }
    Ok(found)
}
