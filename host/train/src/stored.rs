//! A model whose weights can be read one at a time: a checkpoint's, or a plan's before it trains.

use std::path::{Path, PathBuf};

use recipec_data::{Chat, TextCodec};
use recipec_plan::wording::byte_size;
use recipec_plan::{Code, Plan, Problem, Problems, Result, lower};
use recipec_store::files::Lease;
use recipec_store::inputs::{Binding, Inputs, not_found};
use recipec_store::{Environment, layout};

use crate::checkpoint::Checkpoint;
use crate::devices::Unit;
use crate::saved::load_latest;
use crate::starting_weights::StartingWeights;

pub struct Stored {
    pub plan: Plan,
    /// What the plan's paths are relative to.
    pub folder: PathBuf,
    pub codec: TextCodec,
    /// Present if it reads conversations.
    pub chat: Option<Chat>,
    pub(crate) steps: u64,
    pub(crate) weights: StartingWeights,
    _lease: Option<Lease>,
}

/// A small checkpoint can describe a vast model, by adding rows to its embedding.
fn require_room_for(plan: &Plan) -> Result<()> {
    let largest =
        lower(&plan.model).parameters.iter().map(|spec| spec.elements()).max().unwrap_or(0);
    let needed = largest as f64 * 4.0;
    let available = Unit::Cpu.memory_bytes(1).unwrap_or(u64::MAX) as f64;
    let message = format!(
        "one tensor takes {}, and this machine has {}",
        byte_size(needed),
        byte_size(available)
    );
    let problem = Problem::error(Code::OutOfMemory, message).hint("use a larger machine");
    if needed > available { Err(problem.into()) } else { Ok(()) }
}

impl Stored {
    fn new(plan: Plan, folder: &Path, weights: StartingWeights) -> Result<Self> {
        require_room_for(&plan)?;
        let codec = TextCodec::new(plan.tokenizer()?)?;
        let chat = Chat::of(&plan, &codec)?;
        Ok(Self { plan, folder: folder.into(), codec, chat, steps: 0, weights, _lease: None })
    }

    /// What a plan in the current folder starts from.
    pub fn untrained(plan: Plan, inputs: &Inputs, environment: Environment) -> Result<Self> {
        let weights =
            StartingWeights::open(&plan.model, plan.train.seed, inputs, None, environment)?;
        Self::new(plan, Path::new("."), weights)
    }

    /// Opens a checkpoint's folder, or the latest checkpoint of a run's. `copies` say where its
    /// frozen pretrained weights have moved.
    pub fn open(
        path: &Path,
        copies: &[Binding],
        environment: Environment,
        problems: &mut Problems,
    ) -> Result<Self> {
        if !path.exists() {
            return Err(not_found(path, "name the `--out` folder of a run").into());
        }
        let open = |checkpoint: Checkpoint| {
            let (plan, weights) = StartingWeights::of_checkpoint(&checkpoint, copies, environment)?;
            let (steps, _lease) = (checkpoint.position().step, Some(checkpoint.lease()));
            Ok(Self { steps, _lease, ..Self::new(plan, checkpoint.folder(), weights)? })
        };
        let opened = match layout::is_checkpoint(path) {
            true => Some(open(Checkpoint::open(path)?)?),
            false => load_latest(path, problems, open)?,
        };
        opened.ok_or_else(|| {
            let message = match path.join("config.json").exists() {
                true => "this is a model for transformers, not a checkpoint of recipec",
                false => "there is no checkpoint here",
            };
            Problem::error(Code::BadCheckpoint, message)
                .at(path.display())
                .hint("name the `--out` folder of a run that has saved, or one of its checkpoints")
                .into()
        })
    }
}
