//! A checkpoint, loaded for use.

use std::path::{Path, PathBuf};

use recipec_data::inputs::Binding;
use recipec_data::{Chat, Environment, TextCodec, layout};
use recipec_model::{Network, Weights};
use recipec_plan::{Code, Plan, Problem, Problems, Result};

use crate::checkpoint::Checkpoint;
use crate::engine::compute;
use crate::run_folder::load_latest;
use crate::{Generator, KernelChoice};

pub struct Trained {
    pub plan: Plan,
    /// The checkpoint's folder, to which the plan's paths are relative.
    pub folder: PathBuf,
    pub codec: TextCodec,
    /// Present if it was trained on conversations.
    pub chat: Option<Chat>,
    pub(crate) weights: Weights,
    pub(crate) network: Network,
}

impl Trained {
    /// Loads a checkpoint's folder, or the latest checkpoint of a run's. `copies` say where its
    /// frozen pretrained weights have moved.
    pub fn load(
        path: &Path,
        copies: &[Binding],
        environment: Environment,
        problems: &mut Problems,
    ) -> Result<Self> {
        let load = |checkpoint: Checkpoint| {
            let (plan, weights) = checkpoint.load(copies, environment)?;
            let codec = TextCodec::new(plan.tokenizer()?)?;
            let network = compute(|| Network::new(&plan.model, &weights))?;
            Ok(Self {
                chat: Chat::of(&plan, &codec)?,
                plan,
                folder: checkpoint.folder().into(),
                codec,
                weights,
                network,
            })
        };
        if layout::is_checkpoint(path) {
            return load(Checkpoint::open(path)?);
        }
        load_latest(path, problems, load)?.ok_or_else(|| {
            Problem::error(Code::BadCheckpoint, "there is no checkpoint here")
                .at(path.display())
                .hint("name the `--out` folder of a run that has saved, or one of its checkpoints")
                .into()
        })
    }

    pub fn generator(&self, kernels: KernelChoice) -> Result<Generator<'_>> {
        Generator::new(&self.plan, &self.codec, &self.network, kernels.kernels())
    }
}
