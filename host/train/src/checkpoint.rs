//! One checkpoint: a folder that appears whole or not at all. From outside it needs only frozen
//! pretrained weights.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use recipec_data::files::{self, IoContext};
use recipec_data::inputs::{Binding, Inputs};
use recipec_data::layout::{PLAN, STATE, WEIGHTS};
use recipec_data::{Environment, Prepared, digest, read_plan, tokenizer_files};
use recipec_model::Weights;
use recipec_model::tensor_file::{self, TensorFile, damaged};
use recipec_plan::rate::RateCurve;
use recipec_plan::{Code, FORMAT, Plan, Problem, Result, json};
use serde::{Deserialize, Serialize};

use crate::Trainer;
use crate::starting_weights::{self, is_saved, referenced};

const MOMENTS: &str = "optimizer.safetensors";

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
            let weights = trainer
                .weights()
                .iter()
                .filter(|(spec, _)| is_saved(&prepared.plan.model, spec))
                .map(|(spec, parameter)| (&*spec.name, &parameter.value));
            tensor_file::write(&staging.join(WEIGHTS), weights)?;
            tensor_file::write(&staging.join(MOMENTS), trainer.optimizer.moments())?;
            write(PLAN, &plan)?;
            for (name, text) in tokenizer_files(prepared.dataset.codec()) {
                write(name, &text)?;
            }
            if let Some(processor) = prepared.plan.processor()? {
                write(
                    "preprocessor_config.json",
                    &json::pretty(&serde_json::json!(processor.config)),
                )?;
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

    pub fn weights(
        &self,
        plan: &Plan,
        inputs: &Inputs,
        environment: Environment,
    ) -> Result<Weights> {
        starting_weights::load(
            plan,
            inputs,
            Some(&TensorFile::open(&self.verified(WEIGHTS)?)?),
            environment,
        )
    }

    /// The inputs that hold its frozen pretrained weights. It needs no others.
    pub fn referenced_inputs(
        &self,
        plan: &Plan,
        copies: &[Binding],
        environment: Environment,
    ) -> Result<Inputs> {
        let (mut sources, needed) = (plan.inputs.clone(), referenced(&plan.model));
        sources.retain(|input, _| needed.iter().any(|pretrained| pretrained.input == *input));
        Inputs::verify(&sources, &self.folder, copies, environment)
    }

    pub fn load(&self, copies: &[Binding], environment: Environment) -> Result<(Plan, Weights)> {
        let plan = self.plan()?;
        let weights =
            self.weights(&plan, &self.referenced_inputs(&plan, copies, environment)?, environment)?;
        Ok((plan, weights))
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
