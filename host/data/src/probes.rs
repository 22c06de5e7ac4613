//! Runs a parser on its own, for the fuzzer.

use std::path::Path;

use recipec_plan::Result;
use recipec_plan::schema::Fields;

use crate::conversation::energon::Energon;
use crate::corpus::TokenFile;

/// Reads every document, and counts their tokens.
pub fn read_token_file(prefix: &Path) -> Result<usize> {
    let file = TokenFile::open(prefix)?;
    (0..file.documents()).map(|number| Ok(file.document(number)?.len())).sum()
}

pub fn read_energon_metadata(folder: &Path) -> Result<(Vec<String>, Fields)> {
    Ok((Energon::open(folder)?.files(), Energon::fields(folder, &Fields::default())?))
}
