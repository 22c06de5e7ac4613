//! One checkpoint: a folder that appears whole or not at all, and needs nothing from outside.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use recipec_data::files::{self, IoContext};
use recipec_data::{Prepared, digest, read_plan};
use recipec_model::Weights;
use recipec_plan::rate::RateCurve;
use recipec_plan::{Code, FORMAT, Plan, Problem, Result, json};
use serde::{Deserialize, Serialize};

use crate::Trainer;
use crate::tensor_file::{self, TensorFile, damaged};

pub(crate) const PLAN: &str = "plan.json";
const STATE: &str = "state.json";
const WEIGHTS: &str = "model.safetensors";
const MOMENTS: &str = "optimizer.safetensors";
const TOKENIZER: &str = "tokenizer.json";

/// How far a run has come. With the seed, it fixes all that comes next.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Position {
    /// Optimizer steps done.
    pub step: u64,
    pub samples: u64,
    pub tokens: u64,
    pub schedule: RateCurve,
}

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    position: Position,
    digests: BTreeMap<String, String>,
}

pub(crate) struct Checkpoint {
    folder: PathBuf,
    state: State,
}

impl Checkpoint {
    pub fn save(
        folder: &Path,
        prepared: &Prepared,
        trainer: &Trainer,
        position: Position,
    ) -> Result<()> {
        let plan = prepared.plan_text(folder)?;
        files::create_folder_atomically(folder, |staging| {
            let write = |name: &str, text: &str| {
                fs::write(staging.join(name), text).or_cannot("write", folder)
            };
            let weights =
                trainer.weights().iter().map(|(spec, parameter)| (&*spec.name, &parameter.value));
            tensor_file::write(&staging.join(WEIGHTS), weights)?;
            tensor_file::write(&staging.join(MOMENTS), trainer.optimizer.moments())?;
            write(PLAN, &plan)?;
            if let Some(tokenizer) = prepared.dataset.codec().tokenizer_json() {
                write(TOKENIZER, &tokenizer)?;
            }
            let digest =
                |name: &str| Ok((name.to_owned(), digest::of_file_uncached(&staging.join(name))?));
            let digests =
                [PLAN, WEIGHTS, MOMENTS].map(digest).into_iter().collect::<Result<_>>()?;
            write(
                STATE,
                &json::pretty(&serde_json::json!(State { format: FORMAT, position, digests })),
            )
        })
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(STATE).exists()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(STATE);
        let state: serde_json::Value =
            serde_json::from_slice(&files::read_limited(&path, 1 << 20)?)
                .map_err(|error| damaged(&path, error))?;
        if let Some(format) = state["format"].as_u64().filter(|&format| format > FORMAT.into()) {
            let problem = Problem::error(
                Code::UnsupportedFormat,
                format!("the checkpoint has format {format}"),
            );
            return Err(problem.at(folder.display()).hint("upgrade recipec").into());
        }
        let state = serde_json::from_value(state).map_err(|error| damaged(&path, error))?;
        Ok(Self { folder: folder.to_owned(), state })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn position(&self) -> Position {
        self.state.position
    }

    pub fn plan(&self) -> Result<Plan> {
        read_plan(&self.verified(PLAN)?)
    }

    pub fn weights(&self, plan: &Plan) -> Result<Weights> {
        let file = TensorFile::open(&self.verified(WEIGHTS)?)?;
        Weights::new(&plan.model, |spec| file.load(&spec.name, &spec.shape))
    }

    pub fn moments(&self) -> Result<TensorFile> {
        TensorFile::open(&self.verified(MOMENTS)?)
    }

    fn verified(&self, name: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        if !path.is_file() {
            return Err(damaged(&path, "it is missing"));
        }
        if self.state.digests.get(name) != Some(&digest::of_file_uncached(&path)?) {
            return Err(damaged(&path, format!("its digest is not the one in {STATE}")));
        }
        Ok(path)
    }
}
