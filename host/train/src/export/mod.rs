//! Writes a checkpoint as a folder that transformers loads, or as an adapter that peft does.

mod adapter;
mod settings;
mod source;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use candle_core::Tensor;
use recipec_data::files::{self, IoContext};
use recipec_data::inputs::Binding;
use recipec_data::{Environment, layout};
use recipec_model::{stored, tensor_file};
use recipec_plan::schema::Export;
use recipec_plan::tensor_map::expand;
use recipec_plan::{Code, Plan, Problem, Problems, Result, json, parameters};

pub(crate) use self::source::needs_its_source;
use crate::Trained;
use crate::compute::{compute, first_line};

const CONFIG: &str = "config.json";

type Files = BTreeMap<String, Vec<u8>>;
type Tensors = Vec<(String, Tensor)>;

pub struct Exporter<'a> {
    trained: &'a Trained,
    /// The checkpoint's, with the source's settings and without foreign code.
    plan: Plan,
    export: Export,
    /// Where pretrained models have moved.
    copies: &'a [Binding],
}

fn no_adapter(reason: &str) -> Problems {
    Problem::error(Code::Conflict, format!("this cannot be written as an adapter: {reason}"))
        .at("--adapter")
        .hint("leave it out, to write the whole model")
        .into()
}

fn write(out: &Path, small_files: &Files, name: &str, tensors: Tensors) -> Result<()> {
    files::require_vacant(out)?;
    let shapes =
        Vec::from_iter(tensors.iter().map(|(name, tensor)| (name.clone(), tensor.dims().to_vec())));
    let place = files::resolved(out)?;
    files::remove_abandoned(files::parent(&place));
    files::create_folder_atomically(&place, |staging| {
        let tensors = tensors.into_iter().map(|(_, tensor)| Ok(tensor));
        tensor_file::write(&staging.join(name), &shapes, tensors)?;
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
        environment: Environment,
        problems: &mut Problems,
    ) -> Result<Self> {
        let mut plan = trained.plan.clone();
        if plan.model.export.is_some() {
            source::consult(&mut plan, &trained.folder, copies, environment, problems)?;
        }
        let export = plan.model.export.clone().ok_or_else(|| {
            Problem::error(Code::UnsupportedModel, "transformers has no architecture with this mix of blocks")
                .at("model.export")
                .hint("read the checkpoint's model.safetensors directly, or train a family that the manual lists for export; `translate` needs `style=t5` and one tokenizer")
        })?;
        Ok(Self { trained, plan, export, copies })
    }

    /// Any adapters are merged into the weights.
    pub fn write_model(&self, out: &Path) -> Result<()> {
        let mut tensors = self.tensors()?;
        if let Some(lora) = &self.plan.model.lora {
            let specs = parameters::list(&self.plan.model);
            for (mapping, (_, tensor)) in
                expand(&self.export.tensors, &specs).iter().zip(&mut tensors)
            {
                *tensor = compute(|| {
                    adapter::change(mapping, &self.trained.weights, lora)?
                        .map_or(Ok(tensor.clone()), |change| &*tensor + change)
                })?;
            }
        }
        write(out, &self.small_files()?, layout::WEIGHTS, tensors)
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
        let (mut config, tensors) =
            adapter::lay_out(&self.export, &self.trained.weights, lora, self.tensors()?)
                .map_err(|error| no_adapter(&first_line(&error)))?;
        self.describe_base(base, &mut config)?;
        let mut small_files = self.small_files()?;
        // With it, transformers would look for a whole model here.
        small_files.remove(CONFIG);
        small_files.insert("adapter_config.json".to_owned(), json::pretty(&config).into());
        write(out, &small_files, "adapter_model.safetensors", tensors)
    }

    fn tensors(&self) -> Result<Tensors> {
        compute(|| {
            stored::lay_out(&self.export.tensors, &self.trained.weights, |parameter| {
                Ok(parameter.value.clone())
            })
        })
    }
}
