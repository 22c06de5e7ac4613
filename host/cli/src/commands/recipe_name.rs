//! What `RECIPE` on a command line stands for: a file, or a built-in.

use std::path::Path;

use recipec_compiler::Component;
use recipec_plan::wording::suggestion;
use recipec_plan::{Code, Problem, Result};
use recipec_store::layout;

use crate::builtins;
use crate::console::Console;
use crate::sandboxing::Sandboxing;
use crate::settings_file::is_settings_file;

/// The built-in that `path` names, unless a file does.
fn builtin_named(path: &Path) -> Option<Component> {
    let name = path.to_str().filter(|_| !path.is_file())?;
    builtins::recipes()
        .into_iter()
        .find(|recipe| recipe.name == name.strip_suffix(".wasm").unwrap_or(name))
}

pub(super) fn is_recipe(path: &Path) -> bool {
    (builtin_named(path).is_some() && !layout::is_run(path))
        || is_settings_file(path)
        || path.extension().is_some_and(|ending| ending == "wasm")
        || (path.is_file()
            && recipec_store::files::read_start(path, 4).is_ok_and(|head| head == b"\0asm"))
}

pub(super) fn find_recipe(
    path: &Path,
    sandboxing: &Sandboxing,
    console: &Console,
) -> Result<Component> {
    let name = path.display().to_string();
    if let Some(recipe) = builtin_named(path) {
        let message =
            format!("using the built-in recipe `{}`, as no file is called `{name}`", recipe.name);
        console.problem(&Problem::note(Code::BuiltIn, message));
        return Ok(recipe);
    }
    if !path.exists() {
        let known = builtins::recipes().into_iter().map(|recipe| recipe.name);
        let problem = Problem::error(
            Code::UnknownComponent,
            format!("`{name}` is no file and no built-in recipe"),
        );
        return Err(problem.hint(suggestion(name.trim_end_matches(".wasm"), known)).into());
    }
    sandboxing.read(name, path)
}
