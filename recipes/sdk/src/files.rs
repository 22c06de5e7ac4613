//! Reading bound sources.

use serde_json::{Map, Value};

use crate::abi::{inputs, lift};
use crate::{BoundSource, Code, Problem, Result};

const READ_BYTES: u32 = 1 << 20;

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
