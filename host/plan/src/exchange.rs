//! The JSON that passes between the host and a recipe or plugin.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::schema::{
    Checkpoint, Data, Eval, Model, Optimizer, Parallel, SpecialTokens, Tokenizer, Train,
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
    /// A JSON Schema of the object of parameters, without `$ref`.
    #[serde(default)]
    pub parameters: Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputDeclaration {
    pub name: String,
    #[serde(default)]
    pub summary: String,
}

/// A bound source as a guest sees it: no host path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BoundSource {
    /// Names the source in calls to the host.
    pub id: String,
    /// `file`, `folder` or `megatron`. Later releases may add kinds.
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
}

/// A plugin's answer. The host keeps it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Description {
    pub tokenizer: Option<Tokenizer>,
}

impl From<Tokenizer> for Description {
    fn from(tokenizer: Tokenizer) -> Self {
        Self { tokenizer: Some(tokenizer) }
    }
}

/// What the recipe gets in place of a [`Description`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Handles {
    pub tokenizer: Option<TokenizerHandle>,
}

/// A tokenizer's id in the plan, and the facts that a recipe needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenizerHandle {
    pub id: String,
    pub vocab_size: usize,
    pub special: SpecialTokens,
}

/// A recipe's answer: a plan without what only the host may write.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Draft {
    /// Small generated files for inputs that the user left unbound.
    pub inline: BTreeMap<String, Vec<InlineFile>>,
    pub model: Model,
    pub data: Data,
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
            model,
            data,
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
