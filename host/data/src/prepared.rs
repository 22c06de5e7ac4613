//! A plan on disk, and a plan that is ready to run.

use std::path::{Path, PathBuf};

use recipec_plan::schema::Pairs;
use recipec_plan::{Code, Plan, Problem, Problems, Result, json};
use serde_json::Value;

use crate::{Dataset, text};
use recipec_store::files;
use recipec_store::inputs::{Inputs, Location, Pinned};

const MAX_PLAN_BYTES: u64 = 128 << 20;

/// A valid plan, with its inputs verified and its data open.
pub struct Prepared {
    pub plan: Plan,
    pub inputs: Inputs,
    pub dataset: Dataset,
}

impl Prepared {
    /// The text of the plan for a file in `folder`, to which its paths are relative.
    pub fn plan_text(&self, folder: &Path) -> Result<String> {
        Ok(Plan { inputs: self.inputs.relative_to(folder)?, ..self.plan.clone() }.to_text())
    }

    /// The files of its data, and the folder of its pictures.
    pub fn data_paths(&self) -> Vec<PathBuf> {
        let sources =
            data_inputs(&self.plan).into_iter().filter_map(|name| self.inputs.0.get(name));
        let paths = |pinned: &Pinned| match pinned.watch() {
            Some(watch) => watch.paths().collect(),
            None => Vec::from_iter(pinned.location().map(Location::path)),
        };
        sources.flatten().flat_map(paths).collect()
    }
}

/// The names of the inputs that a plan's reader reads.
pub fn data_inputs(plan: &Plan) -> Vec<&str> {
    let reader = &plan.data.reader;
    let targets = reader.pairs().map(Pairs::inputs).unwrap_or_default();
    let images = reader.conversations().and_then(|it| it.images.as_deref());
    plan.data.inputs().into_iter().chain(targets).chain([images]).flatten().collect()
}

/// The JSON in a plan's file, not yet validated.
pub fn read_json(path: &Path, problems: &mut Problems) -> Option<Value> {
    let bytes = problems.recover(files::read_limited(path, MAX_PLAN_BYTES))?;
    let Some(text) = text::decode(&bytes).filter(|text| !text.contains('\0')) else {
        let problem = Problem::error(Code::InvalidJson, "this is not a plan: it is not UTF-8 text");
        problems.push(problem.at(path.display()).hint("make one with `recipec build`"));
        return None;
    };
    json::parse(&text, &path.display().to_string(), problems)
}

/// A valid plan, without a look at its inputs.
pub fn read_plan(path: &Path) -> Result<Plan> {
    let mut problems = Problems::default();
    let plan = read_json(path, &mut problems)
        .and_then(|json| recipec_plan::from_json(json, &mut problems));
    problems.require(plan)
}
