//! One checkpoint: a folder that appears whole or not at all. From outside it needs only frozen
//! pretrained weights. Its tensors are whole, and its weights in f32, whatever ranks, sharding and precision
//! wrote it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use recipec_data::read_plan;
use recipec_plan::estimate::Execution;
use recipec_plan::{Code, FORMAT, Plan, Problem, Result, json};
use recipec_store::digest;
use recipec_store::files::{self, IoContext, Lease};
use recipec_store::layout::{self, OPTIMIZER, PLAN, STATE, WEIGHTS};
use recipec_weights::tensor_file::{TensorFile, damaged};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::position::Position;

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
    /// `write_tensors` is given the folder to write into. `texts` are its other files, by name.
    pub fn create(
        folder: &Path,
        (position, execution): (Position, Execution),
        texts: &[(String, String)],
        write_tensors: impl FnOnce(&Path) -> Result<()>,
        on_progress: impl Fn(),
    ) -> Result<()> {
        files::create_folder_atomically(folder, |staging| {
            let write = |name: &str, text: &str| {
                fs::write(staging.join(name), text).or_cannot("write", folder)
            };
            write_tensors(staging)?;
            texts.iter().try_for_each(|(name, text)| write(name, text))?;
            let digest = |name: &str| {
                Ok((name.to_owned(), digest::hash(&staging.join(name), &|_| on_progress())?))
            };
            let digests =
                [PLAN, WEIGHTS, OPTIMIZER].map(digest).into_iter().collect::<Result<_>>()?;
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
        [WEIGHTS, OPTIMIZER].into_iter().try_for_each(|name| self.verify_file(name, &on_progress))
    }

    /// For when another rank has verified it.
    pub fn take_as_verified(&mut self) {
        self.is_verified = true;
    }

    /// Its weights, or its optimizer's state.
    pub fn tensors(&self, name: &str) -> Result<TensorFile> {
        TensorFile::open(&self.verified(name)?)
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
