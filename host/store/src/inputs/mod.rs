//! Sources on disk: finding what the user named, pinning it in a plan, and verifying it later.

mod folder;
mod links;
mod location;
mod pinned;
mod set;
mod watch;

pub use folder::Folder;
pub use links::LinkPolicy;
pub use location::{Location, not_found, pair_of};
pub use pinned::Pinned;
pub use set::Inputs;
pub use watch::{Watch, changed};

use std::path::PathBuf;
use std::str::FromStr;

/// `--input NAME=SOURCE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub name: String,
    pub source: PathBuf,
}

impl FromStr for Binding {
    type Err = String;

    fn from_str(argument: &str) -> Result<Self, String> {
        let (name, source) = argument
            .split_once('=')
            .filter(|(name, source)| !name.is_empty() && !source.is_empty())
            .ok_or("expected NAME=SOURCE, as in data=corpus.txt")?;
        // Most shells leave a `~` after `=` as it is.
        let from_home =
            source.strip_prefix("~/").and_then(|rest| Some(dirs::home_dir()?.join(rest)));
        Ok(Self { name: name.to_owned(), source: from_home.unwrap_or_else(|| source.into()) })
    }
}
