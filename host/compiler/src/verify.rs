//! Checks a stored plan, hand-edited or not, as thoroughly as a fresh one.

use std::path::Path;

use recipec_data::inputs::{Binding, Inputs, Location, Pinned};
use recipec_data::{Dataset, Environment, Prepared, files, read_json};
use recipec_plan::estimate::{Job, stated_memory};
use recipec_plan::overrides::{self, Setting};
use recipec_plan::schema::{Pairs, Reader};
use recipec_plan::split::PARTS;
use recipec_plan::{Code, Plan, Problem, Problems, Result};

use crate::assemble::data_files;

const TARGET: &str = "target";

/// `copies` rebind inputs, and `settings` may change execution settings. No guest runs.
pub fn verify(
    path: &Path,
    copies: &[Binding],
    settings: &[Setting],
    environment: Environment,
    problems: &mut Problems,
) -> Result<Prepared> {
    let prepared = read_json(path, problems).and_then(|mut document| {
        overrides::apply_execution(settings, &mut document, problems);
        let plan = Plan::from_json(document, problems)?;
        let inputs = problems.recover(Inputs::verify(
            &plan.inputs,
            files::parent(path),
            copies,
            environment,
        ))?;
        prepare(plan, inputs, environment, problems)
    });
    problems.require(prepared)
}

/// Checks a plan against its weights and its data.
pub(crate) fn prepare(
    mut plan: Plan,
    mut inputs: Inputs,
    environment: Environment,
    problems: &mut Problems,
) -> Option<Prepared> {
    recipec_model::stored::check(&plan.model, &inputs, environment.progress, problems);
    let dataset = Dataset::open(&plan, &mut inputs, environment, problems)?;
    plan.skipped = dataset.skipped().to_vec();
    if let Ok(Some(available)) = stated_memory(&plan.parallel) {
        let heaviest = dataset.heaviest(&plan.train);
        let job = Job::new(&plan.model, (&plan.train, &plan.parallel), true, &heaviest);
        problems.extend(job.misfit(available).map(|problem| problem.at("parallel.memory")));
    }
    Some(Prepared { plan, inputs, dataset })
}

fn is_about_reading(key: &str) -> bool {
    key.starts_with("data.fields")
        || ["data.encoding", "data.on_bad_sample", "data.seq_len"].contains(&key)
}

/// The data to measure a checkpoint in `folder` on. If `bindings` name data, all of that is the
/// validation split; otherwise the splits are the plan's own.
pub fn evaluation_data(
    plan: &Plan,
    folder: &Path,
    bindings: &[Binding],
    settings: &[Setting],
    environment: Environment,
    problems: &mut Problems,
) -> Result<Dataset> {
    for Setting { key, .. } in settings.iter().filter(|setting| !is_about_reading(&setting.key)) {
        let problem =
            Problem::error(Code::NoEffect, format!("`{key}` does not say how data is read"));
        problems.push(problem.hint(
            "`eval` takes `data.fields`, `data.encoding`, `data.on_bad_sample` and `data.seq_len`",
        ));
    }
    let mut document = plan.to_json();
    overrides::apply(settings, &mut document, problems);
    let plan = Plan::from_json(document, problems);
    let plan = &problems.require(plan)?;
    let reader = plan.data.reader.conversations();
    let own_images = reader.and_then(|reader| reader.images.as_deref());
    let (images, data): (Vec<_>, Vec<_>) =
        bindings.iter().cloned().partition(|binding| binding.name == "images");
    let mut own = plan.inputs.clone();
    if data.is_empty() {
        own.retain(|name, _| {
            let targets = plan.data.reader.pairs().map(Pairs::inputs).unwrap_or_default();
            [plan.data.inputs(), targets].as_flattened().contains(&Some(name))
                || Some(&**name) == own_images
        });
        let mut inputs = Inputs::verify(&own, folder, &images, environment)?;
        let dataset = Dataset::open(plan, &mut inputs, environment, problems);
        return problems.require(dataset);
    }

    let (mut plan, mut inputs) = (plan.clone(), Inputs::default());
    plan.data.scan_samples = None;
    let kind = serde_json::json!(plan.data.reader)["kind"].as_str().unwrap_or_default().to_owned();
    for Binding { name, source } in &data {
        let location = Location::find(source)?;
        let used = data_files(&location, &kind, problems)?;
        let pinned = Pinned::new(&location, used, environment.cache, environment.progress)?;
        inputs
            .0
            .entry(if name == TARGET { TARGET } else { PARTS[1] }.to_owned())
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
    let recorded =
        own_images.and_then(|name| Some(folder.join(own.get_mut(name)?.first_mut()?.path_mut()?)));
    if let Reader::Conversations(reader) = &mut plan.data.reader {
        let path = images
            .last()
            .map(|binding| binding.source.clone())
            .or(recorded.filter(|path| path.is_dir()));
        reader.images = Some("images".to_owned());
        if let Some(path) = path {
            inputs.0.insert("images".to_owned(), vec![Pinned::pictures(&Location::find(&path)?)?]);
        }
    }
    let dataset = Dataset::open_held_out(&plan, PARTS[1], &mut inputs, environment, problems);
    problems.require(dataset)
}
