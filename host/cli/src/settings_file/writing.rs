//! Writes settings files: an imported one, and the one that a run keeps.

use std::path::Path;

use recipec_plan::overrides::Setting;
use recipec_plan::wording::printable;
use recipec_plan::{Plan, Result};
use recipec_store::inputs::{Inputs, Location};
use recipec_store::{files, layout};
use serde_json::{Map, Value};

use super::{INPUTS, RECIPE};
use crate::builtins;

#[derive(Default)]
pub struct Contents {
    pub comments: Vec<String>,
    pub recipe: String,
    /// Each name, with one of its sources.
    pub inputs: Vec<(String, String)>,
    pub settings: Map<String, Value>,
}

/// As a file in `folder` names it.
pub fn relative(path: &Path, folder: &Path) -> Result<String> {
    let path = files::resolved(files::parent(path))?.join(path.file_name().unwrap_or_default());
    let relative = pathdiff::diff_paths(&path, files::resolved(folder)?).unwrap_or(path);
    Ok(Some(relative.display().to_string()).filter(|it| !it.is_empty()).unwrap_or(".".to_owned()))
}

impl Contents {
    pub fn text(self) -> String {
        let mut inputs = Map::new();
        for (name, _) in &self.inputs {
            let sources =
                Vec::from_iter(self.inputs.iter().filter(|it| it.0 == *name).map(|it| &*it.1));
            inputs.insert(
                name.clone(),
                if let [only] = sources[..] { only.into() } else { sources.into() },
            );
        }
        let mut all = Map::from_iter([(RECIPE.to_owned(), self.recipe.into())]);
        all.extend((!inputs.is_empty()).then(|| (INPUTS.to_owned(), inputs.into())));
        all.extend(self.settings);
        let comment = |text: &String| {
            format!("# {}\n", printable(text).replace(['\n', '\u{2028}', '\u{2029}'], " "))
        };
        String::from_iter(self.comments.iter().map(comment))
            + &serde_yaml_ng::to_string(&all).expect("JSON is YAML")
    }
}

/// Unless the run has one: it may have been edited. `component` is the recipe's file, where this
/// command has built it, and `flags` are that command's.
pub fn keep_in_run(
    run: &Path,
    (plan, inputs): (&Plan, &Inputs),
    component: Option<&Path>,
    flags: &[Setting],
) -> Result<()> {
    let path = run.join(layout::SETTINGS);
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    let made_by = &plan.recipe;
    let mut contents = Contents {
        comments: vec!["What made this run. Edit it, and run it with another `--out`.".to_owned()],
        recipe: match component.filter(|file| file.is_file()) {
            Some(file) => relative(file, run)?,
            None if builtins::recipes().iter().any(|it| it.name == made_by.name) => {
                made_by.name.clone()
            }
            None => format!("{}.wasm", made_by.name),
        },
        ..Contents::default()
    };
    for (name, sources) in inputs.relative_to(run)? {
        for place in sources.iter().filter_map(|source| Location::recorded(source, Path::new(""))) {
            match place.iter().any(|step| step == layout::DERIVED) {
                true => contents
                    .comments
                    .push(format!("The recipe made its `{name}` of an input: bind that again.")),
                false => contents.inputs.push((name.clone(), place.display().to_string())),
            }
        }
    }
    contents.settings.extend(made_by.parameters.clone());
    let (fields, flags) = (plan.to_json(), flags.iter().filter(|flag| flag.is_override()));
    for key in made_by.overridden.iter().chain(flags.map(|flag| &flag.key)) {
        let value = key.split('.').fold(&fields, |section, name| &section[name]);
        contents.settings.insert(key.clone(), value.clone());
    }
    files::write_atomically(&path, contents.text().as_bytes())
}
