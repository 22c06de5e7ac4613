//! `new`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use recipec_plan::{Code, Problem, Result};
use recipec_store::files::{self, IoContext};
use serde_json::json;

use crate::arguments::{Language, New};
use crate::console::Console;

/// Paths in recipec's source, with their text.
const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

pub fn new(arguments: &New, console: &Console) -> Result<()> {
    let (folder, name) = (files::resolved(&arguments.folder)?, files::name_of(&arguments.folder));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || !name.chars().all(is_plain) {
        let problem = Problem::error(Code::InvalidValue, format!("`{name}` cannot name a project"));
        return Err(problem
            .hint("start with a letter, and use only letters, digits, `-` and `_`")
            .into());
    }
    files::require_vacant(&folder)?;
    let kind = if arguments.plugin { "plugin" } else { "recipe" };
    files::create_folder_atomically(&folder, |staging| {
        for (path, text) in template(arguments.lang, kind, &name).chain(sdk(arguments.lang)) {
            let file = staging.join(&path);
            fs::create_dir_all(files::parent(&file))
                .and_then(|()| fs::write(&file, text))
                .or_cannot("write", &folder)?;
        }
        fs::set_permissions(staging.join("build.sh"), Permissions::from_mode(0o755))
            .or_cannot("write", &folder)
    })?;
    let shown = arguments.folder.display().to_string();
    let text = format!(
        "made a {kind} in {shown}\nbuild {name}.wasm with {}",
        arguments.folder.join("build.sh").display()
    );
    console.result(&text, &json!({ "project": shown }))
}

/// The files of this kind of project, and those that all in its language have.
fn template(language: Language, kind: &str, name: &str) -> impl Iterator<Item = (String, String)> {
    let language = format!("{language:?}").to_lowercase();
    let folders = [format!("templates/{language}-{kind}/"), format!("templates/{language}/")];
    SOURCES.iter().filter_map(move |(path, text)| {
        let path = folders.iter().find_map(|folder| path.strip_prefix(folder))?;
        let text = text.replace("my-kind", kind).replace("my-project", name);
        let text = text.replace("my_project", &name.replace('-', "_"));
        Some((path.trim_end_matches(".in").to_owned(), text))
    })
}

/// The SDKs are not published, so a project has its own copy.
fn sdk(language: Language) -> impl Iterator<Item = (String, String)> {
    SOURCES.iter().filter_map(move |&(path, text)| {
        let path = match (language, path.split('/').next()?) {
            (_, "wit") | (Language::Rust, "Cargo.toml" | "host" | "recipes") => path,
            (Language::Python, "python") => {
                path.strip_prefix("python/").filter(|path| path.starts_with("recipec/"))?
            }
            _ => return None,
        };
        let text = if path == "Cargo.toml" {
            text.replace(r#", "plugins/*", "fuzz", "tests/gpu/stand-ins""#, "")
        } else {
            text.to_owned()
        };
        Some((format!("sdk/{path}"), text))
    })
}
