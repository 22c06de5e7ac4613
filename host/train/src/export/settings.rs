//! An export's settings: for the tokenizer, the processor and generation, and an adapter's base.

use recipec_data::export::{serving_files, stop_ids, turn_end};
use recipec_plan::schema::{Dtype, Pretrained, Source};
use recipec_plan::{Result, json};
use recipec_store::files;
use serde_json::{Value, json};

use super::source::place_of;
use super::{CONFIG, Exporter, Files};

/// In the configs of its parts too.
fn state_dtype(config: &mut Value, dtype: Dtype) {
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        match &**key {
            "dtype" | "torch_dtype" => *value = dtype.torch_name().into(),
            _ => state_dtype(value, dtype),
        }
    }
}

impl Exporter<'_> {
    /// All but the weights.
    pub(super) fn small_files(&self, dtype: Dtype) -> Result<Files> {
        let plan = &self.plan;
        let codec = &self.stored.codec;
        let chat = self.stored.chat.as_ref();
        let mut documents = self.export.files.clone();
        if let Some(processor) = plan.processor()? {
            documents.entry("preprocessor_config.json".into()).or_insert(json!(processor.config));
        }
        documents.entry("generation_config.json".into()).or_insert(self.generation_config()?);
        if let Some(config) = documents.get_mut(CONFIG).filter(|config| config.is_object()) {
            state_dtype(config, dtype);
            let pairs = plan.data.reader.pairs();
            if let Some(pairs) =
                pairs.filter(|it| !it.prefix.is_empty() || !config["prefix"].is_null())
            {
                config["prefix"] = json!(pairs.prefix);
            }
            if let Some(id) = turn_end(plan, codec, chat)? {
                let text = if config["text_config"].is_object() {
                    &mut config["text_config"]
                } else {
                    config
                };
                text["eos_token_id"] = id.into();
            }
        }
        let mut all = serving_files(plan, codec, chat)?;
        all.extend(
            documents.iter().map(|(name, value)| (name.clone(), json::pretty(value).into())),
        );
        all.extend(
            self.export.copies.iter().map(|(name, text)| (name.clone(), text.clone().into())),
        );
        Ok(all)
    }

    fn generation_config(&self) -> Result<Value> {
        let (plan, codec) = (&self.plan, &self.stored.codec);
        let mut config = Value::Object(plan.source_settings.clone().unwrap_or_default().generation);
        config["eos_token_id"] = stop_ids(plan, codec, self.stored.chat.as_ref())?.into();
        let special = codec.spec().special;
        for (key, id) in [("bos_token_id", special.bos), ("pad_token_id", special.pad)] {
            if config[key].is_null() && id.is_some() {
                config[key] = id.into();
            }
        }
        // The rows that pad the vocabulary are no tokens.
        let padding = codec.spec().vocab_size..plan.model.decoder.vocab_size;
        if !padding.is_empty() {
            let mut ids = config["suppress_tokens"].as_array().cloned().unwrap_or_default();
            ids.retain(|id| id.as_u64().is_some_and(|id| id < padding.start as u64));
            config["suppress_tokens"] = ids.into_iter().chain(padding.map(Value::from)).collect();
        }
        if let Some(pairs) = plan.data.reader.pairs() {
            config["decoder_start_token_id"] = pairs.target_start.into();
        }
        Ok(config)
    }

    /// Adds what peft's `Auto` classes find and load the base model by.
    pub(super) fn describe_base(&self, base: &Pretrained, config: &mut Value) -> Result<()> {
        match self.plan.inputs.get(&base.input).and_then(|sources| sources.first()) {
            Some(Source::Hub { repository, commit, .. }) => {
                config["base_model_name_or_path"] = json!(repository);
                config["revision"] = json!(commit);
            }
            _ => {
                let place = place_of(base, &self.plan, &self.stored.folder, self.copies);
                let place = place.map(|place| files::resolved(&place)).transpose()?;
                config["base_model_name_or_path"] = json!(place.map(|it| it.display().to_string()));
            }
        }
        let class =
            self.export.files.get(CONFIG).and_then(|config| config["architectures"][0].as_str());
        let model = &self.plan.model;
        match class
            .filter(|class| model.encoder.is_none() && class.ends_with("ForConditionalGeneration"))
        {
            // peft has no task for these, and `AutoPeftModel` refuses an adapter that names one.
            Some(class) => {
                config["task_type"] = Value::Null;
                config["auto_mapping"] =
                    json!({ "base_model_class": class, "parent_library": "transformers" });
            }
            None if model.encoder.is_some() => config["task_type"] = "SEQ_2_SEQ_LM".into(),
            None => config["task_type"] = "CAUSAL_LM".into(),
        }
        Ok(())
    }
}
