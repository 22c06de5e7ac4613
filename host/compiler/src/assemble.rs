//! Joins a recipe's draft with what only the host may write: provenance, inputs and tokenizers.

use std::collections::BTreeMap;
use std::sync::Arc;

use recipec_plan::exchange::{InlineFile, Manifest};
use recipec_plan::schema::{Data, Provenance};
use recipec_plan::split::PARTS;
use recipec_plan::{Code, FORMAT, Plan, Problem, Problems, Result, json, overrides};
use recipec_sandbox::Guest;
use recipec_store::Environment;
use recipec_store::inputs::{Inputs, Location, Pinned};
use recipec_weights::peft;
use serde_json::{Value, json};

use crate::data_sources::DataSource;
use crate::grants::Grant;
use crate::recipe_host::RecipeHost;
use crate::{Arguments, adapters, derived};

const HOST_SECTIONS: [&str; 7] =
    ["format", "recipe", "inputs", "skipped", "source_settings", "tokenizers", "processors"];
const MAX_INLINE_BYTES: usize = 4 << 20;

type FilesByInput = BTreeMap<String, Vec<InlineFile>>;

pub(crate) struct Draft {
    sections: Value,
    inline: FilesByInput,
    derived: FilesByInput,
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
        let [inline, derived] = ["inline", "derived"].map(|kind| {
            let files = sections.shift_remove(kind).unwrap_or(json!({}));
            serde_json::from_value(files).map_err(|error| format!("bad {kind} files: {error}"))
        });
        let (inline, derived): (FilesByInput, FilesByInput) = (inline?, derived?);
        if inline.values().flatten().map(|file| file.text.len()).sum::<usize>() > MAX_INLINE_BYTES {
            return Err(format!("its inline files exceed {} MiB", MAX_INLINE_BYTES >> 20));
        }
        match inline
            .keys()
            .chain(derived.keys())
            .find(|name| !manifest.inputs.iter().any(|input| input.name == **name))
        {
            Some(name) => Err(format!("it has files for `{name}`, which it does not declare")),
            None => Ok(Self { sections: sections.into(), inline, derived }),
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
        if let Some(data) = document.get_mut("data").and_then(Value::as_object_mut) {
            data.insert(
                "rules".to_owned(),
                arguments.resumed.map_or(Data::LATEST_RULES, |plan| plan.data.rules).into(),
            );
        }
        overrides::apply(arguments.settings, &mut document, problems);
        document.get_mut("model").into_iter().for_each(|it| adapters::freeze_base(it, arguments));
        // What the recipe has read and made anew is not needed again.
        let is_replaced =
            |it: &Arc<Grant>| self.derived.contains_key(&it.input) && !it.opened().is_empty();
        let grants = Vec::from_iter(host.grants.0.iter().filter(|it| !is_replaced(it)).cloned());
        let sources = data_sources(&grants, &document, environment, problems);
        let has_validation = |(part, source): &(usize, Result<DataSource>)| {
            *part == 0 && source.as_ref().is_ok_and(|source| source.has_part(1))
        };
        // The recipe's share for validation was meant for data that has none of its own.
        if sources.iter().flatten().any(has_validation)
            && !arguments.settings.iter().any(|setting| setting.key == "data.split")
        {
            document["data"]["split"] = "100".into();
        }

        let mut inputs = Inputs::default();
        let mut all_pinned = true;
        for (grant, data) in grants.iter().zip(sources) {
            let data = data.map(|(_, source)| source).transpose();
            let pinned = data.and_then(|data| pin(grant, data, &document, environment));
            all_pinned &= pinned.is_ok();
            inputs.0.entry(grant.input.clone()).or_default().extend(problems.recover(pinned));
        }
        for (name, file) in
            self.derived.iter().flat_map(|(name, all)| all.iter().map(move |it| (name, it)))
        {
            let saved = derived::save(file, &host.grants.0, arguments.folder, environment);
            all_pinned &= saved.is_ok();
            inputs.0.entry(name.clone()).or_default().extend(problems.recover(saved));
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
        if let Some(earlier) = arguments.resumed.filter(|plan| plan.data.has_first_rules()) {
            keep_picture_defaults(&mut document, earlier, arguments);
        }
        Some((document, inputs, all_pinned))
    }
}

/// The `image` plugin had other defaults when `earlier` was built.
fn keep_picture_defaults(document: &mut Value, earlier: &Plan, arguments: &Arguments) {
    for (id, old) in &earlier.processors {
        let Some(processor) = document["processors"].get_mut(id) else { continue };
        for key in ["alpha", "deep_gray"] {
            if !arguments.settings.iter().any(|setting| setting.key == key) {
                processor[key] = json!(old)[key].take();
            }
        }
    }
}

/// For each grant that is data: the part that it is bound for, and its files.
fn data_sources(
    grants: &[Arc<Grant>],
    draft: &Value,
    environment: Environment,
    problems: &mut Problems,
) -> Vec<Option<(usize, Result<DataSource>)>> {
    let (data, reader) = (&draft["data"], &draft["data"]["reader"]);
    let mut open = |grant: &Arc<Grant>| {
        let part = PARTS
            .iter()
            .position(|part| data[part] == *grant.input || reader[part] == *grant.input)?;
        let kind = reader["kind"].as_str().unwrap_or_default();
        Some((part, DataSource::open(&grant.location, (kind, part), &grant.links, problems)))
    };
    let mut sources = Vec::from_iter(grants.iter().map(&mut open));
    let opened =
        sources.iter_mut().flatten().filter_map(|(part, it)| Some((*part, it.as_mut().ok()?)));
    let (training, mut held_out): (Vec<_>, Vec<_>) = opened.partition(|(part, _)| *part == 0);
    held_out.iter_mut().for_each(|(part, source)| source.keep_to(*part, problems));
    held_out.retain(|_| data["allow_overlap"] != true);
    let held_out = Vec::from_iter(held_out.into_iter().map(|(part, source)| (part, &*source)));
    for (_, source) in training {
        source.keep_from(&held_out, environment, problems);
        problems.extend(source.held_out_by_name());
    }
    sources
}

/// Pins what the plan will read, and what guests have read.
fn pin(
    grant: &Grant,
    data: Option<DataSource>,
    draft: &Value,
    environment: Environment,
) -> Result<Pinned> {
    let (input, mut location) = (&grant.input, &grant.location);
    if draft["data"]["reader"]["images"] == *input {
        return Pinned::pictures(location, &grant.links);
    }
    let mut used = grant.opened().clone();
    if let Some(data) = &data {
        location = &data.location;
        used.extend(data.files.iter().cloned());
        data.withheld.iter().for_each(|name| _ = used.remove(name));
    } else if used.is_empty() {
        let problem = Problem::error(
            Code::NoEffect,
            format!("the input `{input}` is bound, and nothing reads it"),
        );
        return Err(problem.at(location.path().display()).hint("leave it out").into());
    }
    let models = [&draft["model"], &draft["objective"]["teacher"]];
    let pretrained =
        models.into_iter().filter_map(|model| model["pretrained"].as_array()).flatten();
    let files = pretrained
        .filter(|weights| weights["input"] == *input)
        .filter_map(|weights| weights["stored"]["files"].as_array());
    used.extend(files.flatten().filter_map(Value::as_str).map(str::to_owned));
    if let Location::Folder(folder) = location
        && draft["model"]["lora"]["adapter"] == *input
    {
        if !folder.entries("")?.iter().any(|name| name == peft::TENSORS) {
            let problem =
                Problem::error(Code::MissingInput, format!("there is no {}", peft::TENSORS));
            let hint = "save the adapter again with peft, which now writes safetensors";
            return Err(problem.at(location.path().display()).hint(hint).into());
        }
        used.insert(peft::TENSORS.to_owned());
    }
    let pinned = Pinned::new(location, used.into_iter().collect(), &grant.links, environment)?;
    grant.require_untouched().map(|()| pinned)
}

pub(crate) fn is_about_unbound_input(problem: &Problem) -> bool {
    let part = problem
        .at
        .as_deref()
        .and_then(|place| place.strip_prefix("data.reader.").or(place.strip_prefix("data.")));
    [Code::UnknownReference, Code::MissingInput].iter().any(|code| problem.code == code.name())
        && part.is_some_and(|part| PARTS.contains(&part))
}
