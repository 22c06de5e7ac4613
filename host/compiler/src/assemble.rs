//! Joins a recipe's draft with what only the host may write: provenance, inputs and tokenizers.

use std::collections::BTreeMap;

use recipec_data::corpus_files;
use recipec_data::inputs::{Inputs, Location, Pinned};
use recipec_plan::exchange::{InlineFile, Manifest};
use recipec_plan::schema::Provenance;
use recipec_plan::split::PARTS;
use recipec_plan::{Code, FORMAT, Problem, Problems, Result, json, overrides};
use recipec_sandbox::Guest;
use serde_json::{Value, json};

use crate::grants::{Grant, RecipeHost};
use crate::{Arguments, Environment};

const HOST_SECTIONS: [&str; 5] = ["format", "recipe", "inputs", "tokenizers", "processors"];
const MAX_INLINE_BYTES: usize = 4 << 20;

pub(crate) struct Draft {
    sections: Value,
    inline: BTreeMap<String, Vec<InlineFile>>,
}

impl Draft {
    pub fn parse(
        text: &str,
        guest: &Guest,
        manifest: &Manifest,
        problems: &mut Problems,
    ) -> Option<Self> {
        let parsed = json::parse(text, guest.name(), problems)?;
        Self::from_json(parsed, manifest).map_err(|cause| problems.push(guest.failure(cause))).ok()
    }

    fn from_json(draft: Value, manifest: &Manifest) -> Result<Self, String> {
        let Value::Object(mut sections) = draft else {
            return Err("its draft is not a JSON object".into());
        };
        if let Some(key) = HOST_SECTIONS.iter().find(|key| sections.contains_key(**key)) {
            return Err(format!("its draft sets `{key}`, which only the host may write"));
        }
        let inline = sections.shift_remove("inline").unwrap_or(json!({}));
        let inline: BTreeMap<String, Vec<InlineFile>> =
            serde_json::from_value(inline).map_err(|error| format!("bad inline files: {error}"))?;
        if inline.values().flatten().map(|file| file.text.len()).sum::<usize>() > MAX_INLINE_BYTES {
            return Err(format!("its inline files exceed {} MiB", MAX_INLINE_BYTES >> 20));
        }
        match inline.keys().find(|name| !manifest.inputs.iter().any(|input| input.name == **name)) {
            Some(name) => {
                Err(format!("it has inline files for `{name}`, which it does not declare"))
            }
            None => Ok(Self { sections: sections.into(), inline }),
        }
    }

    /// The plan's JSON, its inputs, and whether every source could be pinned.
    pub fn into_document(
        self,
        provenance: Provenance,
        host: &RecipeHost,
        arguments: &Arguments,
        environment: &Environment,
        problems: &mut Problems,
    ) -> Option<(Value, Inputs, bool)> {
        let mut document = self.sections;
        overrides::apply(arguments.settings, &mut document, problems);

        let mut inputs = Inputs::default();
        let mut all_pinned = true;
        for grant in &host.grants.0 {
            let is_data = PARTS.iter().any(|part| document["data"][part] == grant.input);
            let pinned = pin(grant, is_data, environment, problems);
            all_pinned &= pinned.is_ok();
            inputs.0.entry(grant.input.clone()).or_default().extend(problems.recover(pinned));
        }
        for (name, files) in self.inline {
            if inputs.0.contains_key(&name) {
                let message =
                    format!("the recipe puts its own sample in place of the input `{name}`");
                problems
                    .push(Problem::error(Code::Conflict, message).hint("leave that input unbound"));
            } else if !problems.has_errors() {
                let message =
                    format!("`{name}` is not bound, so the recipe's embedded sample is used");
                let hint = format!("train on your own with `--input {name}=PATH`");
                problems.push(Problem::note(Code::EmbeddedSample, message).hint(hint));
            }
            inputs.0.insert(
                name,
                files.into_iter().map(|file| Pinned::inline(file.name, file.text)).collect(),
            );
        }

        document["format"] = FORMAT.into();
        document["recipe"] = json!(provenance);
        document["inputs"] = json!(problems.recover(inputs.relative_to(arguments.folder))?);
        document["tokenizers"] = json!(host.plugins.tokenizers());
        Some((document, inputs, all_pinned))
    }
}

/// Pins what the reader will read and what guests have read.
fn pin(
    grant: &Grant,
    is_data: bool,
    environment: &Environment,
    problems: &mut Problems,
) -> Result<Pinned> {
    let mut used = grant.opened().clone();
    if !is_data && used.is_empty() {
        let message = format!("the input `{}` is bound, and nothing reads it", grant.input);
        let problem = Problem::error(Code::NoEffect, message).at(grant.location.path().display());
        return Err(problem.hint("leave it out").into());
    }
    if let (Location::Folder(folder), true) = (&grant.location, is_data) {
        used.extend(corpus_files(folder, problems)?);
    }
    Pinned::new(
        &grant.location,
        used.into_iter().collect(),
        environment.cache,
        environment.progress,
    )
}

pub(crate) fn is_about_unbound_input(problem: &Problem) -> bool {
    let part = problem.at.as_deref().and_then(|place| place.strip_prefix("data."));
    problem.code == Code::UnknownReference.name() && part.is_some_and(|part| PARTS.contains(&part))
}
