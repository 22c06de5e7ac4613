//! A YAML file that stands for a recipe with its `--input` and `--set` flags.

mod reading;
mod writing;

use std::path::Path;

pub use self::reading::SettingsFile;
pub use self::writing::{Contents, keep_in_run, relative};

const RECIPE: &str = "recipe";
const INPUTS: &str = "inputs";

pub fn is_settings_file(path: &Path) -> bool {
    path.extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("yaml") || it.eq_ignore_ascii_case("yml"))
}
