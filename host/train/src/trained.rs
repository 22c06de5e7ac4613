//! A checkpoint, loaded for use.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device};
use recipec_data::{Chat, Sample, TextCodec};
use recipec_model::{KvCache, Network, Resident, Weights};
use recipec_ops::{Backend, Parameter};
use recipec_plan::schema::Model;
use recipec_plan::wording::byte_size;
use recipec_plan::{Code, Plan, Problem, Problems, Result, lower};
use recipec_store::files::Lease;
use recipec_store::inputs::{Binding, not_found};
use recipec_store::{Environment, layout};

use crate::checkpoint::Checkpoint;
use crate::compute::infer;
use crate::devices::Unit;
use crate::saved::load_latest;
use crate::starting_weights::StartingWeights;
use crate::{Generator, Hardware};

pub struct Trained {
    pub plan: Plan,
    /// The checkpoint's folder, to which the plan's paths are relative.
    pub folder: PathBuf,
    pub codec: TextCodec,
    /// Present if it was trained on conversations.
    pub chat: Option<Chat>,
    pub(crate) backend: Backend,
    pub(crate) weights: Weights,
    pub(crate) network: Network,
    _lease: Lease,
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

pub(crate) fn on_one_device(
    model: &Model,
    source: &StartingWeights,
    backend: &Backend,
) -> Result<(Weights, Network)> {
    let weights = Weights::new(model, |spec| {
        let mut value = source.load(spec)?;
        let dtype = if spec.nf4.is_some() { value.dtype() } else { backend.dtype() };
        if !spec.is_buffer {
            value = infer(|| value.to_dtype(dtype)?.to_device(backend.device()))?;
        }
        Ok::<_, Problems>(Parameter { value, grad: None })
    })?;
    let network = infer(|| Network::new(model, &weights))?;
    Ok((weights, network))
}

impl Trained {
    /// Loads a checkpoint's folder, or the latest checkpoint of a run's. `copies` say where its
    /// frozen pretrained weights have moved. Without `hardware` it stays on the CPU, in f32.
    pub fn load(
        path: &Path,
        copies: &[Binding],
        hardware: Option<&Hardware>,
        environment: Environment,
        problems: &mut Problems,
    ) -> Result<Self> {
        if !path.exists() {
            return Err(not_found(path, "name the `--out` folder of a run").into());
        }
        let remarks = RefCell::new(Problems::default());
        let load = |checkpoint: Checkpoint| {
            let (plan, source) = StartingWeights::of_checkpoint(&checkpoint, copies, environment)?;
            require_room_for(&plan)?;
            let backend = match hardware {
                Some(hardware) => hardware.open_one(&plan, &mut remarks.borrow_mut())?,
                None => Backend::portable(Device::Cpu, DType::F32),
            };
            let (weights, network) = on_one_device(&plan.model, &source, &backend)?;
            let codec = TextCodec::new(plan.tokenizer()?)?;
            Ok(Self {
                chat: Chat::of(&plan, &codec)?,
                plan,
                folder: checkpoint.folder().into(),
                codec,
                backend,
                weights,
                network,
                _lease: checkpoint.lease(),
            })
        };
        let loaded = match layout::is_checkpoint(path) {
            true => Some(load(Checkpoint::open(path)?)?),
            false => load_latest(path, problems, load)?,
        };
        problems.extend(remarks.into_inner());
        loaded.ok_or_else(|| {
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

    pub fn generator(&self) -> Result<Generator<'_>> {
        let next_logits = |piece: &Sample, cache: &mut KvCache| {
            infer(|| self.network.next_logits(&self.backend, &Resident, piece, cache))
        };
        Generator::new(&self.plan, &self.codec, Box::new(next_logits))
    }
}
