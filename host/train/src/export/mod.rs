//! Writes a checkpoint as a folder that transformers loads, or as an adapter that peft does.

mod adapter;
mod settings;
mod source;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use recipec_plan::schema::Export;
use recipec_plan::tensor_map::expand;
use recipec_plan::{Code, Plan, Problem, Problems, Result, json, lower};
use recipec_store::files::{self, IoContext};
use recipec_store::inputs::Binding;
use recipec_store::{Environment, layout};
use recipec_weights::tensor_file::{self, Entry, Piece, Verbatim};

use crate::Trained;
use crate::starting_weights::carrier;
use crate::tensors::in_pieces;

const CONFIG: &str = "config.json";

type Files = BTreeMap<String, Vec<u8>>;

pub struct Exporter<'a> {
    trained: &'a Trained,
    /// The checkpoint's, with the source's settings and without foreign code.
    plan: Plan,
    export: Export,
    /// Where pretrained models have moved.
    copies: &'a [Binding],
    environment: Environment<'a>,
}

fn no_adapter(reason: &str) -> Problems {
    Problem::error(Code::Conflict, format!("this cannot be written as an adapter: {reason}"))
        .at("--adapter")
        .hint("leave it out, to write the whole model")
        .into()
}

fn write(
    out: &Path,
    small_files: &Files,
    name: &str,
    entries: &[Entry],
    tensors: impl Iterator<Item = Result<Piece>>,
    verbatim: &[Verbatim],
) -> Result<()> {
    files::require_vacant(out)?;
    let place = files::resolved(out)?;
    files::remove_abandoned(files::parent(&place));
    files::create_folder_atomically(&place, |staging| {
        tensor_file::write(&staging.join(name), entries, tensors, verbatim)?;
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
        trained: &'a Trained,
        copies: &'a [Binding],
        environment: Environment<'a>,
        problems: &mut Problems,
    ) -> Result<Self> {
        let mut plan = trained.plan.clone();
        if plan.model.export.is_some() {
            source::consult(&mut plan, &trained.folder, copies, environment, problems)?;
        }
        let export = plan.model.export.clone().ok_or_else(|| {
            Problem::error(Code::UnsupportedModel, "transformers has no architecture with this mix of blocks")
                .at("model.export")
                .hint("read the checkpoint's model.safetensors directly, or train a model that docs/models.md lists for export")
        })?;
        Ok(Self { trained, plan, export, copies, environment })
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
    pub fn write_model(&self, out: &Path) -> Result<()> {
        let (model, weights) = (&self.plan.model, &self.trained.weights);
        let specs = lower(model).parameters;
        let mappings = expand(&self.export.tensors, &specs);
        let carrier = carrier(&self.plan, &self.trained.folder, self.copies, self.environment)?;
        let (verbatim, decoded) =
            carrier.as_ref().map(|reader| reader.carried()).transpose()?.unwrap_or_default();
        let entries = mappings
            .iter()
            .map(|it| Entry::of_numbers(it.name.clone(), it.shape(|spec| spec.shape[0])));
        let entries = Vec::from_iter(entries.chain(decoded.iter().cloned()));
        let merged = |spec: &_| adapter::merged(spec, weights, model.lora.as_ref());
        let own = mappings.iter().map(|mapping| recipec_weights::lay_out(mapping, merged));
        let decoded =
            carrier.iter().flat_map(|reader| decoded.iter().map(|entry| reader.whole(&entry.name)));
        let pieces = own.chain(decoded).map(|numbers| numbers.map(Piece::Numbers));
        let mut small_files = self.small_files()?;
        small_files
            .extend(self.merged_base().map(|text| ("README.md".to_owned(), (text + "\n").into())));
        write(out, &small_files, layout::WEIGHTS, &entries, pieces, &verbatim)
    }

    pub fn write_adapter(&self, out: &Path) -> Result<()> {
        let model = &self.plan.model;
        let lora = model.lora.as_ref().ok_or_else(|| no_adapter("the run had no `lora_rank`"))?;
        let base = match &model.pretrained[..] {
            [base]
                if base.stored.is_some()
                    && base.parts == model.parts()
                    && model.decoder.added_rows == 0 =>
            {
                base
            }
            _ => {
                return Err(no_adapter(
                    "it did not start from one stored model, with its own vocabulary",
                ));
            }
        };
        let (mut config, tensors) = adapter::lay_out(&self.export, &self.trained.weights, lora)?;
        self.describe_base(base, &mut config)?;
        let mut small_files = self.small_files()?;
        // With it, transformers would look for a whole model here.
        small_files.remove(CONFIG);
        small_files.insert("adapter_config.json".to_owned(), json::pretty(&config).into());
        let entries = Vec::from_iter(
            tensors
                .iter()
                .map(|(name, tensor)| Entry::of_numbers(name.clone(), tensor.dims().to_vec())),
        );
        let numbers = in_pieces(tensors.into_iter().map(|(_, tensor)| Ok(tensor)));
        write(out, &small_files, "adapter_model.safetensors", &entries, numbers, &[])
    }
}
