//! Reading bound sources.

use crate::abi::{inputs, lift};
use crate::{BoundSource, Result};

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
