//! What in an export makes transformers run code. All of it must be the pretrained model's own.

use std::collections::BTreeSet;
use std::fmt;

use recipec_plan::schema::{Export, Processor};
use recipec_plan::{Plan, Result};
use serde_json::{Map, Value};

use super::source::Files;
use crate::read_plan;
use recipec_store::inputs::{LinkPolicy, Location};
use recipec_store::layout;

/// Parts of the keys whose values transformers imports, downloads or opens.
const POINTING_KEYS: [&str; 6] =
    ["auto_map", "custom_", "implementation", "kernel", "audio_tokenizer", "_file"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CarriedCode {
    /// Python, or JSON that only Python could read.
    File {
        name: String,
        text: String,
    },
    Reference {
        key: String,
        target: String,
    },
}

impl fmt::Display for CarriedCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { name, .. } => write!(f, "{name}"),
            Self::Reference { key, target } => write!(f, "{key}: {target}"),
        }
    }
}

/// `under` is the outermost key above `value` that points to code.
fn add_references(value: &Value, under: Option<&str>, found: &mut BTreeSet<CarriedCode>) {
    match (value, under) {
        (Value::Object(fields), _) => {
            for (key, inner) in fields {
                let points = POINTING_KEYS.iter().any(|part| key.contains(part));
                add_references(inner, under.or(points.then_some(key)), found);
            }
        }
        (Value::Array(items), _) => {
            items.iter().for_each(|item| add_references(item, under, found))
        }
        // A bare name, such as `sdpa`, is one of transformers' own.
        (Value::String(target), Some(key)) if target.contains(['.', '/']) => {
            found.insert(CarriedCode::Reference { key: key.to_owned(), target: target.clone() });
        }
        _ => {}
    }
}

fn references(fields: &Map<String, Value>) -> BTreeSet<CarriedCode> {
    let mut found = BTreeSet::new();
    add_references(&fields.clone().into(), None, &mut found);
    found
}

pub fn carried_code(plan: &Plan) -> BTreeSet<CarriedCode> {
    let mut found = BTreeSet::new();
    let Some(Export { files, copies, .. }) = &plan.model.export else { return found };
    for (name, value) in files {
        match name.ends_with(".json") {
            true => add_references(value, None, &mut found),
            false => {
                _ = found.insert(CarriedCode::File { name: name.clone(), text: value.to_string() })
            }
        }
    }
    for (name, text) in copies.iter().filter(|(name, _)| !name.ends_with(".txt")) {
        match serde_json::from_str(text) {
            Ok(value) if name.ends_with(".json") => add_references(&value, None, &mut found),
            _ => _ = found.insert(CarriedCode::File { name: name.clone(), text: text.clone() }),
        }
    }
    let processors = plan.processors.values().map(|Processor::Image(image)| &image.config);
    let settings = plan.source_settings.iter().flat_map(|it| [&it.generation, &it.tokenizer]);
    found.extend(processors.chain(settings).flat_map(references));
    found
}

/// The plan's code that none of `models` has, byte for byte.
pub fn foreign_code(plan: &Plan, models: &[&Location]) -> Result<BTreeSet<CarriedCode>> {
    let mut foreign = carried_code(plan);
    let links = LinkPolicy::anywhere();
    for model in models {
        let own = match model {
            _ if foreign.is_empty() => break,
            Location::Checkpoint(folder, _) => {
                carried_code(&read_plan(&folder.path().join(layout::PLAN))?)
            }
            Location::Folder(folder) => own_code(&Files::of(folder, &links)?, &foreign)?,
            Location::File(_) | Location::Megatron(_) => continue,
        };
        foreign.retain(|code| !own.contains(code));
    }
    Ok(foreign)
}

/// Of its files, only those that are `sought` are read.
fn own_code(files: &Files, sought: &BTreeSet<CarriedCode>) -> Result<BTreeSet<CarriedCode>> {
    let mut own = BTreeSet::new();
    for name in &files.names {
        if sought
            .iter()
            .any(|code| matches!(code, CarriedCode::File { name: other, .. } if other == name))
        {
            let text = String::from_utf8(files.bytes(name)?);
            own.extend(text.map(|text| CarriedCode::File { name: name.clone(), text }));
        } else if name.ends_with("config.json") && Export::can_hold(name) {
            own.extend(references(&files.object(name)?));
        }
    }
    Ok(own)
}

/// Takes the files out of the plan, and the keys that hold the references.
pub fn remove_code(plan: &mut Plan, unwanted: &BTreeSet<CarriedCode>) {
    fn clean(fields: &mut Map<String, Value>, unwanted: &BTreeSet<CarriedCode>) {
        fields.retain(|key, value| {
            if let Value::Object(inner) = value
                && !POINTING_KEYS.iter().any(|part| key.contains(part))
            {
                clean(inner, unwanted);
            }
            references(&Map::from_iter([(key.clone(), value.clone())])).is_disjoint(unwanted)
        });
    }

    let Some(Export { files, copies, .. }) = &mut plan.model.export else { return };
    let is_unwanted = |name: &String| {
        unwanted
            .iter()
            .any(|code| matches!(code, CarriedCode::File { name: other, .. } if other == name))
    };
    files.retain(|name, value| !is_unwanted(name) && value.is_object());
    copies.retain(|name, _| !is_unwanted(name));
    for text in copies.values_mut() {
        if let Ok(mut fields) = serde_json::from_str(text)
            && !references(&fields).is_disjoint(unwanted)
        {
            clean(&mut fields, unwanted);
            *text = Value::Object(fields).to_string();
        }
    }
    let processors = plan.processors.values_mut().map(|Processor::Image(image)| &mut image.config);
    let settings =
        plan.source_settings.iter_mut().flat_map(|it| [&mut it.generation, &mut it.tokenizer]);
    let documents = files.values_mut().filter_map(Value::as_object_mut);
    documents.chain(processors).chain(settings).for_each(|fields| clean(fields, unwanted));
}
