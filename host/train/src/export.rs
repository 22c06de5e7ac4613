//! Writes a checkpoint as a folder that transformers loads, or as an adapter that peft does.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use candle_core::Tensor;
use recipec_data::files::{self, IoContext};
use recipec_data::{layout, tokenizer_files};
use recipec_model::{stored, tensor_file};
use recipec_plan::schema::{Export, Source};
use recipec_plan::tensor_map::expand;
use recipec_plan::{Code, Problem, Problems, Result, json, parameters};
use serde_json::json;

use crate::compute::{compute, first_line};
use crate::{Trained, adapter};

type Texts = BTreeMap<String, String>;
type Tensors = Vec<(String, Tensor)>;

fn no_adapter(reason: String) -> Problems {
    Problem::error(Code::Conflict, format!("this cannot be written as an adapter: {reason}"))
        .at("--adapter")
        .hint("leave it out, to write the whole model")
        .into()
}

fn write(out: &Path, texts: &Texts, file: &str, tensors: Tensors) -> Result<()> {
    files::require_vacant(out)?;
    let shapes: Vec<_> =
        tensors.iter().map(|(name, tensor)| (name.clone(), tensor.dims().to_vec())).collect();
    let place = files::resolved(out)?;
    files::remove_abandoned(files::parent(&place));
    files::create_folder_atomically(&place, |staging| {
        tensor_file::write(
            &staging.join(file),
            &shapes,
            tensors.into_iter().map(|(_, tensor)| Ok(tensor)),
        )?;
        texts.iter().try_for_each(|(name, text)| {
            fs::write(staging.join(name), text).or_cannot("write", out)
        })
    })
}

impl Trained {
    /// Any adapters are merged into the weights.
    pub fn export(&self, out: &Path) -> Result<()> {
        let (export, mut tensors) = self.laid_out()?;
        if let Some(lora) = &self.plan.model.lora {
            let specs = parameters::list(&self.plan.model);
            for (mapping, (_, tensor)) in expand(&export.tensors, &specs).iter().zip(&mut tensors) {
                *tensor = compute(|| {
                    adapter::change(mapping, &self.weights, lora)?
                        .map_or(Ok(tensor.clone()), |change| &*tensor + change)
                })?;
            }
        }
        let mut texts = self.reading_files()?;
        texts.insert("generation_config.json".to_owned(), self.generation_config()?);
        texts.extend(export.files.iter().map(|(name, value)| (name.clone(), json::pretty(value))));
        texts.extend(export.copies.clone());
        write(out, &texts, layout::WEIGHTS, tensors)
    }

    pub fn export_adapter(&self, out: &Path) -> Result<()> {
        let model = &self.plan.model;
        let lora = model
            .lora
            .as_ref()
            .ok_or_else(|| no_adapter("the run had no `lora_rank`".to_owned()))?;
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
                    "it did not start from one stored model, with its own vocabulary".to_owned(),
                ));
            }
        };
        let repository = match self.plan.inputs.get(&base.input).and_then(|sources| sources.first())
        {
            Some(Source::Hub { repository, .. }) => Some(&**repository),
            _ => None,
        };
        let (export, tensors) = self.laid_out()?;
        let (config, tensors) = adapter::lay_out(export, &self.weights, lora, tensors, repository)
            .map_err(|error| no_adapter(first_line(&error)))?;
        let mut texts = self.reading_files()?;
        texts.insert("adapter_config.json".to_owned(), json::pretty(&config));
        write(out, &texts, "adapter_model.safetensors", tensors)
    }

    fn laid_out(&self) -> Result<(&Export, Tensors)> {
        let export = self.plan.model.export.as_ref().ok_or_else(|| {
            Problem::error(Code::UnsupportedModel, "transformers has no architecture with this mix of blocks")
                .at("model.export")
                .hint("read the checkpoint's model.safetensors directly, or train a family that the manual lists for export; `translate` needs `style=t5` and one tokenizer")
        })?;
        let tensors = compute(|| {
            stored::lay_out(&export.tensors, &self.weights, |parameter| Ok(parameter.value.clone()))
        })?;
        Ok((export, tensors))
    }

    /// The tokenizer, the template and the processor.
    fn reading_files(&self) -> Result<Texts> {
        let mut texts = tokenizer_files(&self.codec);
        if let Some(processor) = self.plan.processor()? {
            texts.push(("preprocessor_config.json", json::pretty(&json!(processor.config))));
        }
        let template = self.chat.as_ref().map(|chat| chat.template_for_export());
        texts.extend(
            template
                .or(self.codec.spec().chat_template.clone())
                .map(|text| ("chat_template.jinja", text)),
        );
        Ok(texts.into_iter().map(|(name, text)| (name.to_owned(), text)).collect())
    }

    fn generation_config(&self) -> Result<String> {
        let mut config = json!({ "eos_token_id": self.generator()?.end_ids() });
        // The rows that pad the vocabulary are no tokens.
        let padding = self.codec.spec().vocab_size..self.plan.model.decoder.vocab_size;
        if !padding.is_empty() {
            config["suppress_tokens"] = padding.collect();
        }
        if let Some(pairs) = self.plan.data.reader.pairs() {
            config["decoder_start_token_id"] = pairs.target_start.into();
        }
        Ok(json::pretty(&config))
    }
}
