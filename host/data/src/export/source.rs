//! Reads the settings of a model and a tokenizer that training has no use for, and an export has.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use recipec_plan::schema::{Dtype, SourceSettings};
use recipec_plan::{Code, Problem, Result};
use serde_json::{Map, Value};

use crate::{read_plan, text};
use recipec_store::inputs::{Folder, LinkPolicy, Location};
use recipec_store::{Silent, files, layout};

const MAX_FILE_BYTES: u64 = 32 << 20;
pub(super) const FURTHER_TEMPLATES: &str = "additional_chat_templates";
/// What `config.json` said of generation, before that had a file of its own.
const GENERATION_IN_CONFIG: [&str; 13] = [
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "max_length",
];

/// The other keys of `tokenizer_config.json` build the pipeline, which the plan holds, or name files.
pub(super) fn is_serving_setting(key: &str) -> bool {
    const KEYS: [&str; 5] = [
        "model_max_length",
        "padding_side",
        "truncation_side",
        "add_prefix_space",
        "response_schema",
    ];
    KEYS.contains(&key)
        || key.ends_with("_special_tokens") && key != "split_special_tokens"
        || key.ends_with("_token") && !key.starts_with("add_")
}

/// Some files of one folder.
pub(super) struct Files<'a> {
    folder: Folder,
    pub names: Vec<String>,
    links: &'a LinkPolicy,
}

impl<'a> Files<'a> {
    pub fn of(folder: &Folder, links: &'a LinkPolicy) -> Result<Self> {
        Ok(Self { folder: folder.clone(), names: folder.entries("")?, links })
    }

    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.links.check(&self.folder.path(), &[name])?;
        files::read_limited(&self.folder.local(name, &Silent)?, MAX_FILE_BYTES)
    }

    fn text(&self, name: &str) -> Result<String> {
        let text = text::decode(&self.bytes(name)?);
        text.ok_or_else(|| self.damaged(name, "this is not Unicode text").into())
    }

    /// Empty if there is no such file.
    pub fn object(&self, name: &str) -> Result<Map<String, Value>> {
        if !self.names.iter().any(|known| known == name) {
            return Ok(Map::new());
        }
        serde_json::from_str(&recipec_plan::json::without_non_finite(&self.text(name)?))
            .map_err(|error| self.damaged(name, &format!("not a JSON object: {error}")).into())
    }

    fn damaged(&self, name: &str, message: &str) -> Problem {
        let problem = Problem::error(Code::InvalidJson, message);
        problem.at(self.folder.describe(name).display()).hint("copy the file again, as UTF-8")
    }

    fn generation(&self) -> Result<Map<String, Value>> {
        let mut config = self.object("generation_config.json")?;
        if config.is_empty() {
            config = self.object("config.json")?;
            config.retain(|key, value| GENERATION_IN_CONFIG.contains(&&**key) && !value.is_null());
        }
        // With the first, transformers would go by config.json instead.
        config.retain(|key, _| !["_from_model_config", "transformers_version"].contains(&&**key));
        Ok(config)
    }

    /// A quantized model's weights are decoded, and bf16 holds them.
    fn dtype(&self) -> Result<Option<Dtype>> {
        let config = Value::Object(self.object("config.json")?);
        if config["quantization_config"].is_object() {
            return Ok(Some(Dtype::Bf16));
        }
        let places = [&config, &config["text_config"]].into_iter();
        let name = places.flat_map(|it| [&it["dtype"], &it["torch_dtype"]]).find_map(Value::as_str);
        Ok(Dtype::ALL.into_iter().find(|dtype| name == Some(dtype.torch_name())))
    }

    fn add_tokenizer(&self, settings: &mut SourceSettings) -> Result<()> {
        let mut config = self.object("tokenizer_config.json")?;
        for entry in config.get("chat_template").and_then(Value::as_array).into_iter().flatten() {
            let named = entry["name"].as_str().zip(entry["template"].as_str());
            settings.templates.extend(named.map(|(name, text)| (name.to_owned(), text.to_owned())));
        }
        if self.names.contains(&format!("{FURTHER_TEMPLATES}/")) {
            for file in self.folder.entries(FURTHER_TEMPLATES)? {
                let Some(name) = file.strip_suffix(".jinja") else { continue };
                let text = self.text(&format!("{FURTHER_TEMPLATES}/{file}"))?;
                settings.templates.insert(name.to_owned(), text);
            }
        }
        settings.templates.remove("default");
        config.retain(|key, _| is_serving_setting(key));
        settings.tokenizer.extend(config);

        let models = self.names.iter().filter(|name| name.ends_with(".model"));
        let is_usual =
            |name: &&String| ["tokenizer.model", "spiece.model"].contains(&name.as_str());
        let is_alone = !self.names.iter().any(|name| name == "tokenizer.json");
        if let Some(name) =
            models.clone().find(is_usual).or(models.clone().next().filter(|_| is_alone))
        {
            // Other libraries use the ending for text. SentencePiece starts with a piece's tag.
            let bytes = Some(self.bytes(name)?).filter(|bytes| bytes.starts_with(&[0x0a]));
            settings.sentencepiece = bytes.map(|bytes| BASE64_STANDARD.encode(bytes));
        }
        Ok(())
    }
}

/// From the sources of a plan's tokenizer. Generation settings hold its ids, so they come from
/// there too, if that `is_the_model`.
pub fn source_settings(
    sources: &[&Location],
    is_the_model: bool,
    links: &LinkPolicy,
) -> Result<Option<SourceSettings>> {
    let mut settings = SourceSettings::default();
    for source in sources {
        match source {
            Location::Checkpoint(folder, _) => {
                return Ok(read_plan(&folder.path().join(layout::PLAN))?.source_settings);
            }
            Location::Folder(folder) => {
                let files = Files::of(folder, links)?;
                files.add_tokenizer(&mut settings)?;
                if is_the_model {
                    settings.generation = files.generation()?;
                }
            }
            Location::File(file) => {
                let folder = Folder::Local(files::parent(file).into());
                let names = vec![files::name_of(file)];
                Files { folder, names, links: &LinkPolicy::anywhere() }
                    .add_tokenizer(&mut settings)?;
            }
            Location::Megatron(_) => {}
        }
    }
    Ok((!sources.is_empty()).then_some(settings))
}

/// The type of a pretrained model's weights, as its config states it.
pub fn source_dtype(model: &Location, links: &LinkPolicy) -> Result<Option<Dtype>> {
    match model {
        Location::Checkpoint(folder, _) => {
            let plan = read_plan(&folder.path().join(layout::PLAN))?;
            Ok(plan.source_settings.and_then(|settings| settings.dtype))
        }
        Location::Folder(folder) => Files::of(folder, links)?.dtype(),
        Location::File(_) | Location::Megatron(_) => Ok(None),
    }
}
