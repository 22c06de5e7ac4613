//! Opens the data that `eval` measures a checkpoint on.

use std::collections::BTreeMap;
use std::path::Path;

use recipec_data::{Dataset, HeldOut, data_inputs};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::schema::{Reader, Source};
use recipec_plan::split::PARTS;
use recipec_plan::{Code, Plan, Problem, Problems, Result};
use recipec_store::Environment;
use recipec_store::inputs::{Binding, Inputs, LinkPolicy, Location, Pinned};

use crate::data_sources::DataSource;

const TARGET: &str = "target";

fn is_about_reading(key: &str) -> bool {
    key.starts_with("data.fields")
        || ["data.encoding", "data.delimiter", "data.on_bad_sample", "data.seq_len"].contains(&key)
}

/// What `eval` was asked to measure.
pub struct Evaluation<'a> {
    /// The checkpoint's, to which its plan's paths are relative.
    pub folder: &'a Path,
    pub bindings: &'a [Binding],
    pub links: &'a LinkPolicy,
    pub part: HeldOut,
}

/// The plan's own splits, or else all the data that is bound, with the part to measure.
pub fn evaluation_data(
    plan: &Plan,
    &Evaluation { folder, bindings, links, part }: &Evaluation,
    environment: Environment,
    problems: &mut Problems,
) -> Result<(Dataset, HeldOut)> {
    let own = |copies| Inputs::verify(&data_sources(plan), folder, copies, environment);
    let (images, data): (Vec<_>, Vec<_>) =
        bindings.iter().cloned().partition(|binding| binding.name == "images");
    let binds_training = data.iter().any(|binding| binding.name == plan.data.train);
    let mut inputs = if data.is_empty() {
        own(&images)?
    } else if binds_training
        && own(&images).is_err()
        && let Ok(moved) = own(bindings)
    {
        moved
    } else {
        if part == HeldOut::Test && !data.iter().any(|binding| binding.name.starts_with(PARTS[2])) {
            let problem =
                Problem::error(Code::NoEffect, "other data is measured whole, not by split");
            problems.push(problem.at("--test").hint("leave it out"));
        }
        let dataset = other_data(plan, folder, [&data, &images], links, environment, problems)?;
        return Ok((dataset, HeldOut::Validation));
    };
    let dataset = Dataset::open(plan, &mut inputs, environment, problems);
    problems.require(dataset).map(|dataset| (dataset, part))
}

/// The plan with other settings for reading data.
pub fn with_settings(plan: &Plan, settings: &[Setting], problems: &mut Problems) -> Result<Plan> {
    for Setting { key, .. } in settings.iter().filter(|setting| !is_about_reading(&setting.key)) {
        let problem =
            Problem::error(Code::NoEffect, format!("`{key}` does not say how data is read"));
        problems.push(problem.hint(
            "it takes `data.fields`, `data.encoding`, `data.delimiter`, `data.on_bad_sample` and `data.seq_len`",
        ));
    }
    let mut document = plan.to_json();
    overrides::apply(settings, &mut document, problems);
    let plan = recipec_plan::from_json(document, problems);
    problems.require(plan)
}

fn images_of(plan: &Plan) -> Option<&str> {
    plan.data.reader.conversations()?.images.as_deref()
}

fn data_sources(plan: &Plan) -> BTreeMap<String, Vec<Source>> {
    let mut inputs = plan.inputs.clone();
    let names = data_inputs(plan);
    inputs.retain(|name, _| names.contains(&name.as_str()));
    inputs
}

/// The one that is bound, or else that of the plan in `folder`. Its pictures are still to be pinned.
pub fn pictures_folder(
    plan: &Plan,
    folder: &Path,
    bound: &[Binding],
    links: &LinkPolicy,
) -> Result<Option<Pinned>> {
    let recorded = images_of(plan)
        .and_then(|name| Some(folder.join(plan.inputs.get(name)?.first()?.clone().path_mut()?)));
    let path = bound.last().map(|it| it.source.clone()).or(recorded.filter(|path| path.is_dir()));
    path.map(|path| Pinned::pictures(&Location::find(&path)?, links)).transpose()
}

/// All of `data` is its validation split.
fn other_data(
    plan: &Plan,
    folder: &Path,
    [data, images]: [&[Binding]; 2],
    links: &LinkPolicy,
    environment: Environment,
    problems: &mut Problems,
) -> Result<Dataset> {
    let pictures = pictures_folder(plan, folder, images, links)?;
    let (mut plan, mut inputs) = (plan.clone(), Inputs::default());
    plan.data.scan_samples = None;
    let kind = serde_json::json!(plan.data.reader)["kind"].as_str().unwrap_or_default().to_owned();
    for Binding { name, source } in data {
        let part = if name.starts_with(PARTS[2]) { 2 } else { 1 };
        let mut source =
            DataSource::open(&Location::find(source)?, (&kind, part), links, problems)?;
        source.keep_to(part, problems);
        let pinned = Pinned::new(&source.location, source.files, links, environment)?;
        inputs
            .0
            .entry(if name.ends_with(TARGET) { TARGET } else { PARTS[1] }.to_owned())
            .or_default()
            .push(pinned);
    }
    let count = |name: &str| inputs.0.get(name).map_or(0, Vec::len);
    if count(TARGET) != if kind == "pairs" { count(PARTS[1]) } else { 0 } {
        let problem =
            Problem::error(Code::MissingInput, "these inputs are not what this model reads");
        return Err(problem
            .hint(
                "give a translation model a `target` for each `source`, and any other model `data`",
            )
            .into());
    }
    if let Reader::Pairs(pairs) = &mut plan.data.reader {
        pairs.validation = Some(TARGET.to_owned());
    }
    // Other records name other pictures, so the folder is pinned afresh.
    if let Reader::Conversations(reader) = &mut plan.data.reader {
        reader.images = Some("images".to_owned());
        inputs.0.extend(pictures.map(|pinned| ("images".to_owned(), vec![pinned])));
    }
    let dataset = Dataset::open_held_out(&plan, PARTS[1], &mut inputs, environment, problems);
    problems.require(dataset)
}
