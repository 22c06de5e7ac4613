//! Which files of a folder are its corpus.

use std::path::Path;

use recipec_plan::wording::listed;
use recipec_plan::{Code, Problem, Problems, Result};

use crate::files;
use crate::inputs::Location;
use crate::text::Layout;

/// The sorted relative names of the text, JSON and Megatron files at any depth. Hidden files are
/// left out, and any others with a warning.
pub fn corpus_files(folder: &Path, problems: &mut Problems) -> Result<Vec<String>> {
    let (mut used, mut others) = (Vec::new(), Vec::new());
    let names = files::names_below(folder)?;
    let is_wanted = Layout::chooser(&names, &[Layout::Plain, Layout::Records]);
    for name in names {
        let is_half = name.ends_with(".bin") || name.ends_with(".idx");
        if is_half {
            Location::find(&folder.join(&name))?;
        }
        if is_half || is_wanted(&name) { &mut used } else { &mut others }.push(name);
    }
    let hint = "a folder's corpus is its .parquet files, or else its .txt, .md, .jsonl and .json files, or \
                else its .csv files, and its .bin and .idx pairs; bind any other text file by name";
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
