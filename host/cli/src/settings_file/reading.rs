//! From a settings file to what the flags would have said.

use std::path::{Path, PathBuf};

use recipec_plan::overrides::{ALTERNATIVES, SECTIONS, Setting};
use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::inputs::{Binding, Location};
use serde_yaml_ng::Value;

use super::{INPUTS, RECIPE};
use crate::builtins;
use crate::yaml::YamlFile;

pub struct SettingsFile {
    pub file: YamlFile,
    pub recipe: PathBuf,
    pub inputs: Vec<Binding>,
    pub settings: Vec<Setting>,
}

/// The plan's sections and `inputs` nest. Any other value is a recipe's parameter, whole.
fn flatten(key: String, value: Value, entries: &mut Vec<(String, Value)>) {
    let section = key.split('.').next().unwrap_or_default();
    match value {
        Value::Mapping(fields) if SECTIONS.contains(&section) || key == INPUTS => {
            for (name, value) in fields {
                flatten(format!("{key}.{}", text_of(&name)), value, entries);
            }
        }
        Value::Null if SECTIONS.contains(&&*key) || key == INPUTS => {}
        value => entries.push((key, value)),
    }
}

/// As it would follow `--set`.
fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        other => serde_json::to_string(other).unwrap_or_else(|_| format!("{other:?}")),
    }
}

impl SettingsFile {
    pub fn read(path: &Path) -> Result<Self> {
        let (file, keys) = YamlFile::read(path)?;
        let mut entries = Vec::new();
        keys.into_iter().for_each(|(key, value)| flatten(text_of(&key), value, &mut entries));
        let Some((_, Value::String(recipe))) =
            entries.iter().find(|(key, _)| key == RECIPE).cloned()
        else {
            let hint = "add one, as in `recipe: finetune`; `recipec import` translates another trainer's config";
            let problem = Problem::error(Code::MissingKey, "the file names no `recipe`");
            return Err(problem.at(file.place_of(RECIPE)).hint(hint).into());
        };
        let mut own =
            Self { file, recipe: PathBuf::new(), inputs: Vec::new(), settings: Vec::new() };
        let is_built_in =
            builtins::recipes().iter().any(|it| it.name == recipe.trim_end_matches(".wasm"));
        own.recipe = Some(own.located(&recipe))
            .filter(|it| it.is_file() || !is_built_in)
            .unwrap_or(recipe.into());

        let mut problems = Problems::default();
        for (place, (key, value)) in entries.iter().enumerate().filter(|(_, it)| it.0 != RECIPE) {
            let added =
                require_single(key, value, &entries[..place]).and_then(|()| own.add(key, value));
            let placed = |problem: Problem| problem.at(own.file.place_of(key));
            problems.extend(added.err().into_iter().flatten().map(placed));
        }
        problems.require(Some(own))
    }

    fn located(&self, source: &str) -> PathBuf {
        match source.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None if source.starts_with("hf:") => source.into(),
            None => self.file.path.with_file_name(source),
        }
    }

    fn add(&mut self, key: &str, value: &Value) -> Result<()> {
        let misplaced = |message: String| {
            let hint = "write `inputs:`, and below it each name with its source or a list of them";
            Err(Problem::error(Code::InvalidValue, message).hint(hint).into())
        };
        let Some(name) = key.strip_prefix("inputs.") else {
            if [INPUTS, "data", "model"].contains(&key) {
                return misplaced(format!("`{key}` takes no value here"));
            }
            self.settings.push(Setting { key: key.to_owned(), text: text_of(value) });
            return Ok(());
        };
        for source in value.as_sequence().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let Some(text) = source.as_str().filter(|text| !text.is_empty()) else {
                return misplaced(format!("the input `{name}` names no source"));
            };
            self.inputs.push(Binding { name: name.to_owned(), source: self.located(text) });
        }
        Ok(())
    }

    /// Flags win. An input that they bind is bound by them alone.
    pub fn overridden(mut self, inputs: &[Binding], settings: &[Setting]) -> Result<Self> {
        self.inputs.retain(|own| inputs.iter().all(|flag| flag.name != own.name));
        self.settings.retain(|own| settings.iter().all(|flag| flag.key != own.key));
        let mut problems = Problems::default();
        for Binding { name, source } in
            self.inputs.iter().filter(|it| !it.source.to_string_lossy().starts_with("hf:"))
        {
            let place = || self.file.place_of(&format!("{INPUTS}.{name}"));
            let missing = Location::find(source).err().into_iter().flatten();
            problems.extend(missing.map(|it| if it.at.is_none() { it.at(place()) } else { it }));
        }
        self.inputs.extend_from_slice(inputs);
        self.settings.extend_from_slice(settings);
        problems.require(Some(self))
    }
}

/// Among flags the last one counts, and in a file the order should not.
fn require_single(key: &str, value: &Value, earlier: &[(String, Value)]) -> Result<()> {
    let pairs = ALTERNATIVES.map(|(section, pair)| pair.map(|name| format!("{section}.{name}")));
    let pair = pairs.iter().find(|pair| !value.is_null() && pair.iter().any(|it| it == key));
    let clashes = |(other, value): &&(String, Value)| {
        other == key || (!value.is_null() && pair.is_some_and(|pair| pair.contains(other)))
    };
    earlier.iter().find(clashes).map_or(Ok(()), |(other, _)| {
        let message = format!("`{other}` is set already, and `{key}` would undo it");
        Err(Problem::error(Code::Conflict, message).hint("keep one of them").into())
    })
}
