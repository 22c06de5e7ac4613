//! One checkpoint: a folder that appears whole or not at all. From outside it needs only frozen
//! pretrained weights. Its tensors are whole and in f32, whatever ranks, sharding and precision
//! wrote it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use recipec_data::files::{self, IoContext, Lease};
use recipec_data::inputs::{Binding, Inputs};
use recipec_data::layout::{self, MOMENTS, PLAN, STATE, WEIGHTS};
use recipec_data::{Environment, Prepared, SourceCodec, digest, read_plan, tokenizer_files};
use recipec_model::initial_value;
use recipec_model::tensor_file::{self, TensorFile, damaged};
use recipec_plan::estimate::Execution;
use recipec_plan::parameters::{self, ParameterSpec};
use recipec_plan::{Code, FORMAT, Plan, Problem, Result, json};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::Trainer;
use crate::compute::compute;
use crate::engine::Engine;
use crate::export::needs_its_source;
use crate::position::Position;
use crate::starting_weights::{StartingWeights, referenced};
use crate::state::Kept;

const MOMENT_KINDS: [Kept; 2] = [Kept::FirstMoment, Kept::SecondMoment];

/// The name of the digest that guards `state.json` itself.
const POSITION: &str = "position";

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    position: Position,
    /// How the steps before it were executed.
    execution: Execution,
    digests: BTreeMap<String, String>,
}

pub(crate) struct Checkpoint {
    folder: PathBuf,
    state: State,
    /// Whether its digests have been compared already, by this rank or the first.
    is_verified: bool,
    lease: Lease,
}

/// The plan, and the files of its tokenizers and processor, for a checkpoint in `folder`.
pub(crate) fn small_files(prepared: &Prepared, folder: &Path) -> Result<Vec<(String, String)>> {
    let Prepared { plan, dataset, .. } = prepared;
    let mut texts = vec![(PLAN.to_owned(), prepared.plan_text(folder)?)];
    let sources = SourceCodec::of(plan)?.filter(|_| plan.tokenizers.len() > 1);
    let codecs = [("", dataset.codec())]
        .into_iter()
        .chain(sources.iter().map(|sources| ("source_", sources.codec())));
    for (prefix, codec) in codecs {
        texts.extend(
            tokenizer_files(codec)
                .into_iter()
                .map(|(name, text)| (format!("{prefix}{name}"), text)),
        );
    }
    if let Some(processor) = plan.processor()? {
        let config = json::pretty(&serde_json::json!(processor.config));
        texts.push(("preprocessor_config.json".to_owned(), config));
    }
    Ok(texts)
}

/// Of its JSON as written, without white space. A later library may spell the numbers otherwise.
fn digest_of(position: &str) -> String {
    digest::of_bytes(String::from_iter(position.split_ascii_whitespace()).as_bytes())
}

impl State {
    fn into_text(mut self) -> String {
        let digest = digest_of(&serde_json::json!(self.position).to_string());
        self.digests.insert(POSITION.to_owned(), digest);
        json::pretty(&serde_json::json!(self))
    }
}

impl Checkpoint {
    /// All ranks call this together. The first writes what the others send it, a bucket at a time.
    /// Its plan's paths are relative to `base`.
    pub fn save(
        [folder, base]: [&Path; 2],
        prepared: &Prepared,
        trainer: &Trainer,
        position: Position,
    ) -> Result<()> {
        let (state, model) = (&trainer.state, &prepared.plan.model);
        let (team, execution) = (&state.engine.team, state.engine.execution);
        let (weights, moments) = (
            state.gathered(Kept::Weight),
            MOMENT_KINDS.into_iter().flat_map(|kept| state.gathered(kept)),
        );
        if !team.is_first() {
            return weights.chain(moments).try_for_each(|tensor| tensor.map(drop));
        }
        let small_files = small_files(prepared, base)?;
        files::create_folder_atomically(folder, |staging| {
            let write = |name: &str, text: &str| {
                fs::write(staging.join(name), text).or_cannot("write", folder)
            };
            let shape = |kept: Kept, spec: &ParameterSpec| (kept.name(spec), spec.shape.clone());
            // What is neither trained nor pretrained still has its first value, unrounded.
            let mut idle = parameters::list(model);
            idle.retain(|spec| !spec.is_trained && spec.is_saved(model));
            let shapes = state.trained().chain(&idle).map(|spec| shape(Kept::Weight, spec));
            let first_values =
                idle.iter().map(|spec| compute(|| initial_value(spec, prepared.plan.train.seed)));
            tensor_file::write(
                &staging.join(WEIGHTS),
                &Vec::from_iter(shapes),
                weights.chain(first_values),
            )?;
            let shapes = MOMENT_KINDS
                .into_iter()
                .flat_map(|kept| state.trained().map(move |spec| shape(kept, spec)));
            tensor_file::write(&staging.join(MOMENTS), &Vec::from_iter(shapes), moments)?;
            small_files.iter().try_for_each(|(name, text)| write(name, text))?;
            let digest = |name: &str| {
                Ok((name.to_owned(), digest::hash(&staging.join(name), &|_| team.progress())?))
            };
            let digests =
                [PLAN, WEIGHTS, MOMENTS].map(digest).into_iter().collect::<Result<_>>()?;
            write(STATE, &State { format: FORMAT, position, execution, digests }.into_text())
        })
    }

    /// Replaces the position that a checkpoint states, unless a plan may have pinned it.
    pub fn restate(folder: &Path, position: Position) -> Result<()> {
        let Self { state, lease, .. } = Self::open(folder)?;
        drop(lease);
        let text = State { position, ..state }.into_text();
        match folder.is_symlink() {
            true => Ok(()),
            false => layout::unless_needed(folder, || {
                files::write_atomically(&folder.join(STATE), text.as_bytes())
            }),
        }
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let (path, lease) = (folder.join(STATE), layout::lease(folder)?);
        let bytes = files::read_limited(&path, 1 << 20)?;
        let fields: BTreeMap<String, &RawValue> =
            serde_json::from_slice(&bytes).map_err(|error| damaged(&path, error))?;
        let text_of = |field: &str| fields.get(field).map_or("", |value| value.get());
        if let Some(format) =
            text_of("format").parse().ok().filter(|&format: &u64| format > FORMAT.into())
        {
            let problem = Problem::error(
                Code::UnsupportedFormat,
                format!("the checkpoint has format {format}"),
            );
            return Err(problem.at(folder.display()).hint("upgrade recipec").into());
        }
        let state: State = serde_json::from_slice(&bytes).map_err(|error| damaged(&path, error))?;
        if state.digests.get(POSITION) != Some(&digest_of(text_of(POSITION))) {
            return Err(damaged(&path, "its position does not match its digest"));
        }
        Ok(Self { folder: folder.to_owned(), state, is_verified: false, lease })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn lease(&self) -> Lease {
        self.lease.clone()
    }

    pub fn position(&self) -> Position {
        self.state.position
    }

    pub fn execution(&self) -> Execution {
        self.state.execution
    }

    pub fn plan(&self) -> Result<Plan> {
        read_plan(&self.verified(PLAN)?)
    }

    /// Reads all that a resume needs, and compares it with the digests.
    pub fn verify(&self, on_progress: impl Fn()) -> Result<()> {
        [WEIGHTS, MOMENTS].into_iter().try_for_each(|name| self.verify_file(name, &on_progress))
    }

    /// Once some rank has verified the checkpoint.
    pub fn resume(
        mut self,
        prepared: &Prepared,
        engine: Engine,
        environment: Environment,
    ) -> Result<Trainer> {
        self.is_verified = true;
        let weights = self.weights(&prepared.plan, &prepared.inputs, environment)?;
        let moments = TensorFile::open(&self.verified(MOMENTS)?)?;
        Trainer::new(&prepared.plan, engine, &|spec, kept| match kept {
            Kept::Weight => weights.load(spec).map(Some),
            _ => moments.load(&kept.name(spec), &spec.shape).map(Some),
        })
    }

    fn weights(
        &self,
        plan: &Plan,
        inputs: &Inputs,
        environment: Environment,
    ) -> Result<StartingWeights> {
        let saved = TensorFile::open(&self.verified(WEIGHTS)?)?;
        StartingWeights::open(plan, inputs, Some(saved), environment)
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
        // An export may still want the model, for its code or its settings.
        let is_model =
            |copy: &Binding| plan.model.pretrained.iter().any(|it| it.input == copy.name);
        let is_for_export =
            sources.is_empty() && needs_its_source(plan) && copies.iter().all(is_model);
        Inputs::verify(
            &sources,
            &self.folder,
            if is_for_export { &[] } else { copies },
            environment,
        )
    }

    pub fn load(
        &self,
        copies: &[Binding],
        environment: Environment,
    ) -> Result<(Plan, StartingWeights)> {
        let plan = self.plan()?;
        let weights =
            self.weights(&plan, &self.referenced_inputs(&plan, copies, environment)?, environment)?;
        Ok((plan, weights))
    }

    fn verified(&self, name: &str) -> Result<PathBuf> {
        if !self.is_verified {
            self.verify_file(name, &|| {})?;
        }
        Ok(self.folder.join(name))
    }

    fn verify_file(&self, name: &str, on_progress: &impl Fn()) -> Result<()> {
        let path = self.folder.join(name);
        if !path.is_file() {
            return Err(damaged(&path, "it is missing"));
        }
        if self.state.digests.get(name) != Some(&digest::hash(&path, &|_| on_progress())?) {
            return Err(damaged(&path, format!("its digest is not the one in {STATE}")));
        }
        Ok(())
    }
}
