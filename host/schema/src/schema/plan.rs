use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Checkpoint, Data, Distillation, Eval, ImageProcessor, Model, Objective, Optimizer, Parallel,
    Preference, Source, SourceSettings, Tokenizer, Train,
};
use crate::wording::suggestion;
use crate::{Code, Problem, Result, json};

/// Everything that a training run needs, as data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub struct Plan {
    /// The version of the plan format.
    pub format: u32,
    pub recipe: Provenance,
    /// The sources of each input.
    pub inputs: BTreeMap<String, Vec<Source>>,
    pub model: Model,
    pub data: Data,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objective: Option<Objective>,
    #[serde(default)]
    pub train: Train,
    #[serde(default)]
    pub optimizer: Optimizer,
    #[serde(default)]
    pub parallel: Parallel,
    #[serde(default)]
    pub eval: Eval,
    #[serde(default)]
    pub checkpoint: Checkpoint,
    /// The records that `data.on_bad_sample=skip` leaves out. It is only a record.
    #[serde(default)]
    pub skipped: Vec<Skipped>,
    /// What an export keeps of the model and the tokenizer that the plan starts from.
    #[serde(default)]
    pub source_settings: Option<SourceSettings>,
    /// Processors by id.
    #[serde(default)]
    pub processors: BTreeMap<String, Processor>,
    /// Tokenizers by id.
    pub tokenizers: BTreeMap<String, Tokenizer>,
}

impl Plan {
    pub fn to_json(&self) -> Value {
        serde_json::to_value(self).expect("a plan has only string keys")
    }

    /// The bytes of `plan.json`.
    pub fn to_text(&self) -> String {
        json::pretty(&self.to_json())
    }

    pub fn preference(&self) -> Option<Preference> {
        match self.objective {
            Some(Objective::Preference(settings)) => Some(settings),
            _ => None,
        }
    }

    pub fn distillation(&self) -> Option<&Distillation> {
        match &self.objective {
            Some(Objective::Distillation(settings)) => Some(settings),
            _ => None,
        }
    }

    pub fn teacher(&self) -> Option<&Model> {
        self.distillation().map(|settings| &*settings.teacher)
    }

    /// Its model, and any teacher.
    pub fn models(&self) -> impl Iterator<Item = &Model> {
        [&self.model].into_iter().chain(self.teacher())
    }

    /// The tokenizer that the data is read with. A valid plan has one.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer_named(self.data.reader.tokenizer(), "data.reader.tokenizer")
    }

    /// The tokenizer of what the encoder reads, if the plan reads pairs.
    pub fn source_tokenizer(&self) -> Result<Option<&Tokenizer>> {
        let id = self.data.reader.pairs().map(|pairs| &pairs.source_tokenizer);
        id.map(|id| self.tokenizer_named(id, "data.reader.source_tokenizer")).transpose()
    }

    fn tokenizer_named(&self, id: &str, at: &str) -> Result<&Tokenizer> {
        self.tokenizers.get(id).ok_or_else(|| {
            Problem::error(Code::UnknownReference, format!("the plan has no tokenizer `{id}`"))
                .at(at)
                .hint(suggestion(id, self.tokenizers.keys()))
                .into()
        })
    }

    /// The processor that pictures are read with, if the plan has pictures.
    pub fn processor(&self) -> Result<Option<&ImageProcessor>> {
        let Some(id) =
            self.data.reader.conversations().and_then(|reader| reader.processor.as_ref())
        else {
            return Ok(None);
        };
        let Processor::Image(processor) = self.processors.get(id).ok_or_else(|| {
            Problem::error(Code::UnknownReference, format!("the plan has no processor `{id}`"))
                .at("data.reader.processor")
                .hint(suggestion(id, self.processors.keys()))
        })?;
        Ok(Some(processor))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Processor {
    /// Prepares pictures for the image encoder.
    Image(ImageProcessor),
}

/// The bad records of one kind in one source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub struct Skipped {
    /// The input that holds them.
    pub input: String,
    /// Which of its sources, counted from 0.
    pub source: usize,
    /// What is wrong with the first.
    pub reason: String,
    /// How many there are.
    pub count: u64,
    /// The file and line, or the shard and key, of the first 10,000.
    pub places: Vec<String>,
}

/// What made the plan. It has no effect on a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub struct Provenance {
    /// The recipe's name.
    pub name: String,
    /// The digest of the recipe component.
    pub digest: String,
    /// The recipe parameters that the user set.
    #[serde(default)]
    pub parameters: BTreeMap<String, Value>,
    /// The plan's fields that the user set.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub overridden: BTreeSet<String>,
    /// The digest of each plugin component that the recipe called, and of any recipe that it extends.
    #[serde(default)]
    pub plugins: BTreeMap<String, String>,
}
