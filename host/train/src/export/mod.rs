//! Writes a checkpoint as a folder that transformers loads, or as an adapter that peft does.

mod adapter;
mod card;
mod settings;
mod shards;
mod source;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use recipec_plan::schema::{Dtype, Export};
use recipec_plan::tensor_map::expand;
use recipec_plan::{Code, Plan, Problem, Problems, Result, json, lower};
use recipec_store::Environment;
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::Binding;
use recipec_weights::peft::Layout;
use recipec_weights::tensor_file::Entry;

use self::shards::Pending;
use crate::Stored;
use crate::starting_weights::carrier;
use crate::tensors::numbers_of;

const CARD: &str = "README.md";
const CONFIG: &str = "config.json";

type Files = BTreeMap<String, Vec<u8>>;

/// How the weights are written.
#[derive(Clone, Copy)]
pub struct Storage {
    /// Unless given, the source's type for a model, and f32 for an adapter.
    pub dtype: Option<Dtype>,
    pub shard_bytes: u64,
}

pub struct Exporter<'a> {
    stored: &'a Stored,
    /// The checkpoint's, with the source's settings and without foreign code.
    plan: Plan,
    export: Export,
    /// Where pretrained models have moved.
    copies: &'a [Binding],
    environment: Environment<'a>,
}

fn no_adapter(reason: String) -> Problems {
    Problem::error(Code::Conflict, format!("this cannot be written as an adapter: {reason}"))
        .at("--adapter")
        .hint("leave it out, to write the whole model")
        .into()
}

fn write(out: &Path, small_files: &Files, tensors: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    files::require_vacant(out)?;
    let place = files::resolved(out)?;
    files::remove_abandoned(files::parent(&place));
    files::create_folder_atomically(&place, |staging| {
        tensors(staging)?;
        small_files.iter().try_for_each(|(name, bytes)| {
            let path = staging.join(name);
            fs::create_dir_all(files::parent(&path))
                .and_then(|()| fs::write(&path, bytes))
                .or_cannot("write", out)
        })
    })
}

impl<'a> Exporter<'a> {
    pub fn new(
        stored: &'a Stored,
        copies: &'a [Binding],
        environment: Environment<'a>,
        problems: &mut Problems,
    ) -> Result<Self> {
        let mut plan = stored.plan.clone();
        if plan.model.export.is_some() {
            source::consult(&mut plan, &stored.folder, copies, environment, problems)?;
        }
        let export = plan.model.export.clone().ok_or_else(|| {
            Problem::error(Code::UnsupportedModel, "transformers has no architecture with this mix of blocks")
                .at("model.export")
                .hint("read the checkpoint's model.safetensors directly, or train a model that docs/models.md lists for export")
        })?;
        Ok(Self { stored, plan, export, copies, environment })
    }

    /// Where that is not simply the pretrained model, what `write_model` merges the adapters into.
    pub fn merged_base(&self) -> Option<String> {
        self.plan.model.quantize.as_ref().map(|_| {
            "The adapters are merged into the 4-bit (NF4) weights that they were trained on, decoded, and not into \
             the unquantized ones. Quantizing this to NF4 again would round most of them away: for that, load the adapter \
             onto the quantized base.".to_owned()
        })
    }

    /// Any adapters are merged into the weights.
    pub fn write_model(&self, out: &Path, storage: Storage) -> Result<()> {
        let usual = self.plan.source_settings.as_ref().and_then(|source| source.dtype);
        let dtype = storage.dtype.or(usual).unwrap_or(Dtype::F32);
        let specs = lower(&self.plan.model).parameters;
        let merged = |spec: &_| numbers_of(&self.stored.weights.merged(spec)?);
        let mut tensors = Vec::new();
        for mapping in expand(&self.export.tensors, &specs) {
            let entry =
                Entry::of_numbers(mapping.name.clone(), mapping.shape(|spec| spec.shape[0]));
            // transformers keeps these in f32, such as the biases by which experts are chosen.
            let dtype = if mapping.parameters[0].is_buffer { Dtype::F32 } else { dtype };
            tensors.push(Pending::new(entry, dtype, move || {
                recipec_weights::lay_out(&mapping, merged)
            }));
        }

        let carrier = carrier(&self.plan, &self.stored.folder, self.copies, self.environment)?;
        let (verbatim, decoded) =
            carrier.as_ref().map(|reader| reader.carried()).transpose()?.unwrap_or_default();
        let decoded = carrier.iter().flat_map(|reader| {
            decoded
                .iter()
                .map(move |it| Pending::new(it.clone(), dtype, move || reader.whole(&it.name)))
        });
        let tensors = (tensors.into_iter().chain(decoded).collect(), &verbatim[..]);

        let mut small_files = self.small_files(dtype)?;
        small_files.insert(CARD.to_owned(), self.card(false).into());
        write(out, &small_files, |folder| {
            shards::write(folder, "model", tensors, storage.shard_bytes)
        })
    }

    /// In one file, since peft reads no shards.
    pub fn write_adapter(&self, out: &Path, storage: Storage) -> Result<()> {
        let model = &self.plan.model;
        let specs = lower(model).parameters;
        let mut layout = Layout::of(model, &specs).map_err(no_adapter)?;
        self.describe_base(&model.pretrained[0], &mut layout.config)?;

        let dtype = storage.dtype.unwrap_or(Dtype::F32);
        let mut small_files = self.small_files(dtype)?;
        // With it, transformers would look for a whole model here.
        small_files.remove(CONFIG);
        small_files.insert("adapter_config.json".to_owned(), json::pretty(&layout.config).into());
        small_files.insert(CARD.to_owned(), self.card(true).into());
        let pending = |(name, tensor): (String, candle_core::Tensor)| {
            Pending::new(Entry::of_numbers(name, tensor.dims().to_vec()), dtype, move || {
                numbers_of(&tensor)
            })
        };
        let tensors =
            adapter::tensors(&layout, &self.stored.weights)?.into_iter().map(pending).collect();
        write(out, &small_files, |folder| {
            shards::write(folder, "adapter_model", (tensors, &[]), u64::MAX)
        })
    }
}
