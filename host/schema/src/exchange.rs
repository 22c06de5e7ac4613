//! The JSON that passes between the host and a recipe or plugin.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::schema::{
    Checkpoint, Connector, Data, Decoder, DeepGray, Encoder, Eval, Export, Model, Objective,
    Optimizer, Orientation, Parallel, Pretrained, Processor, SpecialTokens, Tokenizer, Train,
    Vision,
};

/// What a component says about itself, before any input is open.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The plan format that the component speaks.
    pub format: u32,
    pub name: String,
    #[serde(default)]
    pub summary: String,
    /// The inputs that a user may bind.
    #[serde(default)]
    pub inputs: Vec<InputDeclaration>,
    /// The plugins that a recipe may call.
    #[serde(default)]
    pub plugins: Vec<String>,
    /// A built-in recipe whose inputs and parameters it takes over. It is called like a plugin, with
    /// defaults for its parameters as the options, and answers with its draft.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extends: Option<String>,
    /// A JSON Schema of the object of parameters, without `$ref`.
    #[serde(default)]
    pub parameters: Value,
    /// Whether it hands on, or refuses, the fields of a model that it does not know.
    #[serde(default)]
    pub keeps_unknown_fields: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputDeclaration {
    pub name: String,
    #[serde(default)]
    pub summary: String,
    /// An `hf:ORG/REPO[@REVISION]` that is bound if the user binds nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
}

/// A bound source as a guest sees it: no host path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BoundSource {
    /// Names the source in calls to the host.
    pub id: String,
    /// The input that it is bound to.
    #[serde(default)]
    pub input: String,
    /// `file`, `folder` (a hub repository too), `megatron` or `run`. Later releases may add kinds.
    pub kind: String,
    /// The file's name; empty for other kinds.
    #[serde(default)]
    pub name: String,
}

/// The argument of a recipe's `build`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BuildRequest {
    pub inputs: BTreeMap<String, Vec<BoundSource>>,
    /// The parameters that the user set, already checked against the manifest.
    pub parameters: Map<String, Value>,
}

/// What a recipe asks of a plugin.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DescribeRequest {
    /// The only sources that the plugin may read.
    pub sources: Vec<BoundSource>,
    /// Settings that the plugin defines.
    pub options: Map<String, Value>,
    /// Special tokens that the host adds to the described tokenizer, if it lacks them.
    pub add_tokens: Vec<String>,
    /// Whether the host also adds a start token and an end token, if it lacks them.
    pub add_ends: bool,
    /// The host adds these to a request for an export: the `config` of each pretrained part.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub source_configs: Vec<Value>,
}

/// A plugin's answer. The host keeps it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Description {
    pub tokenizer: Option<Tokenizer>,
    /// Keys of `tokenizer_config.json` that the tokenizer's class implies. An export states them.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub tokenizer_defaults: Map<String, Value>,
    pub processor: Option<Processor>,
    /// Passed on to the recipe whole, as is `export`.
    pub model: Option<ModelParts>,
    pub export: Option<Export>,
}

/// The parts that a stored model has, for a recipe to join and edit.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelParts {
    pub vision: Option<Vision>,
    pub connector: Option<Connector>,
    pub encoder: Option<Encoder>,
    pub decoder: Option<Decoder>,
    pub pretrained: Option<Pretrained>,
    /// How an encoder-decoder's sequences start.
    pub starts: Option<Starts>,
    /// Other names for parameters. The host takes each rule whose tensor the files hold in place of
    /// the usual one. A rule for the head says that it is tied unless it is stored. One with the
    /// usual name is taken if the tensor has its shape.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_layouts: Vec<crate::schema::TensorRule>,
    /// The host keeps it, and gives it back with a request for an export.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<Value>,
    /// For a model that can be exported only with files of its own.
    pub export: Option<Export>,
}

impl ModelParts {
    /// A key of `config` for further JSON files by name, which go with its carried tensors.
    pub const FILES: &str = "_files";
}

/// As the fields of the same meaning in [`crate::schema::Pairs`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Starts {
    pub prefix: String,
    pub source: Option<u32>,
    pub target: u32,
}

/// The options that ask a model plugin how a finished model is exported.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExportRequest {
    #[serde(deserialize_with = "crate::whole::deserialize")]
    pub export: Model,
    pub tokenizer: TokenizerHandle,
    pub processor: Option<ProcessorHandle>,
}

impl ExportRequest {
    pub fn new(
        export: Model,
        tokenizer: TokenizerHandle,
        processor: Option<ProcessorHandle>,
    ) -> Self {
        Self { export, tokenizer, processor }
    }
}

impl From<Tokenizer> for Description {
    fn from(tokenizer: Tokenizer) -> Self {
        Self { tokenizer: Some(tokenizer), ..Self::default() }
    }
}

/// What the recipe gets in place of a [`Description`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Handles {
    pub tokenizer: Option<TokenizerHandle>,
    pub processor: Option<ProcessorHandle>,
    #[serde(deserialize_with = "crate::whole::deserialize")]
    pub model: Option<ModelParts>,
    pub export: Option<Export>,
}

/// An image processor's id in the plan, and the facts that a recipe needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessorHandle {
    pub id: String,
    /// The token that stands for a picture.
    pub token: String,
    /// What a chat template writes for a picture, if that is not `token`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marker: Option<String>,
    /// Its `preprocessor_config.json`.
    pub config: Map<String, Value>,
    /// The two choices that the config does not record.
    pub orientation: Option<Orientation>,
    pub deep_gray: Option<DeepGray>,
}

impl ProcessorHandle {
    /// A key of `config` for the processor's other JSON files, by name.
    pub const FILES: &str = "_files";
}

/// A tokenizer's id in the plan, and the facts that a recipe needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenizerHandle {
    pub id: String,
    pub vocab_size: usize,
    /// A digest that is equal where two tokenizers give each id the same text.
    #[serde(default)]
    pub vocabulary: String,
    pub special: SpecialTokens,
    /// The ids of the tokens that the request asked to add.
    #[serde(default)]
    pub added: BTreeMap<String, u32>,
    #[serde(default)]
    pub has_chat_template: bool,
    /// That template, and the special tokens that it names.
    #[serde(default)]
    pub chat_template: Option<String>,
    #[serde(default)]
    pub template_tokens: Vec<String>,
    /// For a table, the tokens of one row.
    #[serde(default)]
    pub row_len: Option<usize>,
    /// For a table, the rows that it was fitted to.
    #[serde(default)]
    pub rows: Option<u64>,
}

/// A recipe's answer: a plan without what only the host may write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Draft {
    /// Small generated files for inputs that the user left unbound.
    pub inline: BTreeMap<String, Vec<InlineFile>>,
    /// Data that the recipe has made of a bound input, to be read in its place. The host saves each
    /// file beside the plan.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub derived: BTreeMap<String, Vec<InlineFile>>,
    pub model: Model,
    pub data: Data,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objective: Option<Objective>,
    pub train: Train,
    pub optimizer: Optimizer,
    pub parallel: Parallel,
    pub eval: Eval,
    pub checkpoint: Checkpoint,
}

impl Draft {
    pub fn new(model: Model, data: Data) -> Self {
        Self {
            inline: BTreeMap::new(),
            derived: BTreeMap::new(),
            model,
            data,
            objective: None,
            train: Train::default(),
            optimizer: Optimizer::default(),
            parallel: Parallel::default(),
            eval: Eval::default(),
            checkpoint: Checkpoint::default(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InlineFile {
    pub name: String,
    pub text: String,
}

impl InlineFile {
    pub fn text(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into() }
    }
}
