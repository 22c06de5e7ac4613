//! One function for each command.

mod answers;
mod components;
mod diff;
mod doctor;
mod eval;
mod explain;
mod export;
mod generate;
mod new;
mod plans;
mod preparing;
mod recipe_name;
mod report;
mod run;
mod summary;
mod trained;

use std::path::Path;

use recipec_data::files;
use recipec_plan::{Code, Problem, Result};

pub use self::components::{pack, recipes};
pub use self::diff::diff;
pub use self::doctor::doctor;
pub use self::eval::eval;
pub use self::explain::explain;
pub use self::export::export;
pub use self::generate::generate;
pub use self::new::new;
pub use self::plans::{build, check, fetch};
pub use self::report::report;
pub use self::run::run;

const WASM_MAGIC: &[u8] = b"\0asm";

/// The first bytes of a regular file; none for anything else.
fn head_of(path: &Path) -> Vec<u8> {
    path.is_file().then(|| files::read_start(path, 4096).ok()).flatten().unwrap_or_default()
}

/// An output replaces only an empty file or one of its own kind, so a slip of `-o` loses nothing.
fn require_replaceable(path: &Path, kind: &str, is_of_kind: impl Fn(&[u8]) -> bool) -> Result<()> {
    let is_empty_file = path.is_file() && path.metadata().is_ok_and(|file| file.len() == 0);
    if !path.exists() || is_empty_file || is_of_kind(&head_of(path)) {
        return Ok(());
    }
    Err(Problem::error(
        Code::OutputInUse,
        format!("this exists and is not {kind}, so it is not replaced"),
    )
    .at(path.display())
    .hint("choose another name, or remove it first")
    .into())
}
