//! Reading bound sources.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::abi::{from_json, inputs, lift};
use crate::{BoundSource, Code, Problem, Result};

const READ_BYTES: u32 = 1 << 20;
const RECORDS_AT_ONCE: u32 = 4096;

/// The sorted names in a folder of a source (`""` is the source itself). Folders end in `/`.
pub fn entries(source: &BoundSource, path: &str) -> Result<Vec<String>> {
    Ok(inputs::entries(&source.id, path).map_err(lift)?)
}

/// A whole file of a source (`""` is the source itself).
pub fn read(source: &BoundSource, path: &str) -> Result<Vec<u8>> {
    let file = inputs::open(&source.id, path).map_err(lift)?;
    let mut bytes = Vec::new();
    loop {
        let piece = file.read(bytes.len() as u64, READ_BYTES).map_err(lift)?;
        bytes.extend_from_slice(&piece);
        if piece.len() < READ_BYTES as usize {
            return Ok(bytes);
        }
    }
}

/// Streams a file through the host's reader of a `format`: `json` gives objects, `lines` strings,
/// and `csv` lists of strings, with the header first.
pub fn records<T: DeserializeOwned>(
    source: &BoundSource,
    path: &str,
    format: &str,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let records = inputs::open_records(&source.id, path, &json!({ "format": format }).to_string())
        .map_err(lift)?;
    let batch = move || match records
        .next(RECORDS_AT_ONCE)
        .map_err(|problem| lift(problem).into())
        .transpose()?
        .and_then(|text| from_json::<Vec<T>>(&text))
    {
        Ok(batch) => Some(batch.into_iter().map(Ok).collect()),
        Err(problems) => Some(vec![Err(problems)]),
    };
    Ok(std::iter::from_fn(batch).flatten())
}

/// The JSON object in a file of a folder, or `None` if there is no such file.
pub fn read_object(source: &BoundSource, name: &str) -> Result<Option<Map<String, Value>>> {
    if source.kind != "folder" || !entries(source, "")?.iter().any(|entry| entry == name) {
        return Ok(None);
    }
    let bytes = read(source, name)?;
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map(Some)
        .map_err(|error| {
            let problem = Problem::error(Code::InvalidJson, format!("not a JSON object: {error}"));
            problem
                .at(format!("{}: {name}", source.input))
                .hint("copy the file again, as UTF-8")
                .into()
        })
}
