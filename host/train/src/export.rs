//! Writes a checkpoint as a folder that transformers loads.

use std::fs;
use std::path::Path;

use recipec_data::files::{self, IoContext};
use recipec_data::{layout, tokenizer_files};
use recipec_model::{stored, tensor_file};
use recipec_plan::{Code, Problem, Result, json};
use serde_json::json;

use crate::Trained;
use crate::engine::compute;

impl Trained {
    pub fn export(&self, out: &Path) -> Result<()> {
        let export = self.plan.model.export.as_ref().ok_or_else(|| {
            Problem::error(Code::UnsupportedModel, "transformers has no architecture with this mix of blocks")
                .at("model.export")
                .hint("read the checkpoint's model.safetensors directly, or train a family that the manual lists for export")
        })?;
        if out.exists() && !(out.is_dir() && files::children(out)?.is_empty()) {
            let problem =
                Problem::error(Code::OutputInUse, "this exists already, and is not replaced");
            return Err(problem.at(out.display()).hint("name a new or empty folder").into());
        }
        let mut texts: Vec<_> =
            export.files.iter().map(|(name, value)| (&**name, json::pretty(value))).collect();
        texts.extend(tokenizer_files(&self.codec));
        let mut generation = json!({ "eos_token_id": self.generator()?.end_ids() });
        // The rows that pad the vocabulary are no tokens.
        let padding = self.codec.spec().vocab_size..self.plan.model.decoder.vocab_size;
        if !padding.is_empty() {
            generation["suppress_tokens"] = padding.collect();
        }
        texts.push(("generation_config.json", json::pretty(&generation)));
        if let Some(processor) = self.plan.processor()? {
            texts.push(("preprocessor_config.json", json::pretty(&json!(processor.config))));
        }
        let template = self.chat.as_ref().map(|chat| chat.template_for_export());
        texts.extend(
            template
                .or(self.codec.spec().chat_template.clone())
                .map(|text| ("chat_template.jinja", text)),
        );

        let tensors = compute(|| {
            stored::lay_out(&export.tensors, &self.weights, |parameter| Ok(parameter.value.clone()))
        })?;
        let shapes: Vec<_> =
            tensors.iter().map(|(name, tensor)| (name.clone(), tensor.dims().to_vec())).collect();
        files::create_folder_atomically(&files::resolved(out)?, |staging| {
            tensor_file::write(
                &staging.join(layout::WEIGHTS),
                &shapes,
                tensors.into_iter().map(|(_, tensor)| Ok(tensor)),
            )?;
            texts.iter().try_for_each(|(name, text)| {
                fs::write(staging.join(name), text).or_cannot("write", out)
            })
        })
    }
}
