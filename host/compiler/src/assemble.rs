//! Joins a recipe's draft with what only the host may write: provenance, inputs and tokenizers.

use std::collections::BTreeMap;

use recipec_data::inputs::{Folder, Inputs, Location, Pinned};
use recipec_data::{Environment, conversation_files, corpus_files, table_files};
use recipec_plan::exchange::{InlineFile, Manifest};
use recipec_plan::schema::Provenance;
use recipec_plan::split::PARTS;
use recipec_plan::{Code, FORMAT, Problem, Problems, Result, json, overrides};
use recipec_sandbox::Guest;
use serde_json::{Value, json};

use crate::Arguments;
use crate::grants::Grant;
use crate::recipe_host::RecipeHost;

const HOST_SECTIONS: [&str; 6] =
    ["format", "recipe", "inputs", "skipped", "tokenizers", "processors"];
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
        environment: Environment,
        problems: &mut Problems,
    ) -> Option<(Value, Inputs, bool)> {
        let mut document = self.sections;
        overrides::apply(arguments.settings, &mut document, problems);

        let mut inputs = Inputs::default();
        let mut all_pinned = true;
        for grant in &host.grants.0 {
            let pinned = pin(grant, &document, environment, problems);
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
        let described = host.plugins.descriptions().used_by(&document["data"]["reader"]);
        document["tokenizers"] = json!(described.tokenizers);
        document["processors"] = json!(described.processors);
        Some((document, inputs, all_pinned))
    }
}

/// Pins what the plan will read, and what guests have read.
fn pin(
    grant: &Grant,
    draft: &Value,
    environment: Environment,
    problems: &mut Problems,
) -> Result<Pinned> {
    let (input, location, reader) = (&grant.input, &grant.location, &draft["data"]["reader"]);
    if reader["images"] == *input {
        return Pinned::pictures(location);
    }
    let mut used = grant.opened().clone();
    if PARTS.iter().any(|part| draft["data"][part] == *input || reader[part] == *input) {
        used.extend(data_files(location, reader["kind"].as_str().unwrap_or_default(), problems)?);
    } else if used.is_empty() {
        let problem = Problem::error(
            Code::NoEffect,
            format!("the input `{input}` is bound, and nothing reads it"),
        );
        return Err(problem.at(location.path().display()).hint("leave it out").into());
    }
    let pretrained = draft["model"]["pretrained"].as_array().into_iter().flatten();
    let files = pretrained
        .filter(|weights| weights["input"] == *input)
        .filter_map(|weights| weights["stored"]["files"].as_array());
    used.extend(files.flatten().filter_map(Value::as_str).map(str::to_owned));
    Pinned::new(location, used.into_iter().collect(), environment.cache, environment.progress)
}

/// The files of a folder that a reader of some `kind` will read.
pub(crate) fn data_files(
    location: &Location,
    kind: &str,
    problems: &mut Problems,
) -> Result<Vec<String>> {
    match location {
        Location::File(_) => Ok(Vec::new()),
        Location::Megatron(_) if ["text", "pairs"].contains(&kind) => Ok(Vec::new()),
        Location::Folder(Folder::Local(folder)) if kind == "conversations" => {
            conversation_files(folder)
        }
        Location::Folder(Folder::Local(folder)) if kind == "table" => table_files(folder),
        Location::Folder(Folder::Local(folder)) if kind == "text" => corpus_files(folder, problems),
        Location::Folder(_) | Location::Checkpoint(_) | Location::Megatron(_) => {
            let problem = Problem::error(
                Code::UnsupportedInput,
                "this kind of source cannot be this recipe's data",
            );
            Err(problem
                .at(location.path().display())
                .hint("bind local files; `recipec recipes` says which")
                .into())
        }
    }
}

pub(crate) fn is_about_unbound_input(problem: &Problem) -> bool {
    let part = problem
        .at
        .as_deref()
        .and_then(|place| place.strip_prefix("data.reader.").or(place.strip_prefix("data.")));
    [Code::UnknownReference, Code::MissingInput].iter().any(|code| problem.code == code.name())
        && part.is_some_and(|part| PARTS.contains(&part))
}
