//! Reading bound sources.

use recipec_schema::json::tagging_non_finite;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{BoundSource, Code, Problem, Result, host};

/// The sorted names in a folder of a source (`""` is the source itself). Folders end in `/`.
pub fn entries(source: &BoundSource, path: &str) -> Result<Vec<String>> {
    host::entries(source, path)
}

/// A whole file of a source (`""` is the source itself).
pub fn read(source: &BoundSource, path: &str) -> Result<Vec<u8>> {
    host::read(source, path)
}

/// Streams a file through the host's reader of a `format`: `json` gives objects, `lines` strings,
/// and `csv` lists of strings, with the header first.
pub fn records<T: DeserializeOwned>(
    source: &BoundSource,
    path: &str,
    format: &str,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    host::records(source, path, format)
}

/// The JSON object in a file of a folder, or `None` if there is no such file.
pub fn read_object(source: &BoundSource, name: &str) -> Result<Option<Map<String, Value>>> {
    if source.kind != "folder" || !entries(source, "")?.iter().any(|entry| entry == name) {
        return Ok(None);
    }
    let bytes = read(source, name)?;
    let text = str::from_utf8(&bytes).map_err(serde::de::Error::custom);
    text.and_then(|text| {
        serde_json::from_str(&tagging_non_finite(text.trim_start_matches('\u{feff}')))
    })
    .map(Some)
    .map_err(|error| {
        let problem = Problem::error(Code::InvalidJson, format!("not a JSON object: {error}"));
        problem.at(format!("{}: {name}", source.input)).hint("copy the file again, as UTF-8").into()
    })
}
