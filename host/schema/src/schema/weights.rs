use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::unknown::{UnknownFields, is_default};
use super::{MAX_PATTERNS, MAX_SIZE};

/// Weights that some parts of the model start from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Pretrained {
    /// The input that holds them.
    pub input: String,
    /// The parts that are taken from it.
    pub parts: Vec<Part>,
    /// How its files store them; null for a checkpoint of recipec.
    #[serde(default)]
    pub stored: Option<StoredWeights>,
    /// The numbers in its `carried` tensors, or in those of the model that an earlier run started
    /// from. The host counts them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub carried_parameters: u64,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Pretrained {
    pub fn new(input: impl Into<String>, parts: Vec<Part>, stored: Option<StoredWeights>) -> Self {
        Self {
            input: input.into(),
            parts,
            stored,
            carried_parameters: 0,
            unknown: UnknownFields::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Part {
    Vision,
    Connector,
    Encoder,
    Decoder,
}

impl Part {
    /// The start of its parameters' names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vision => "vision",
            Self::Connector => "connector",
            Self::Encoder => "encoder",
            Self::Decoder => "decoder",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct StoredWeights {
    /// Safetensors or PyTorch `.bin` files in the input.
    pub files: Vec<String>,
    /// Pairs of a prefix of stored names and what replaces it. The first that fits applies.
    #[schemars(length(max = MAX_PATTERNS))]
    pub renames: Vec<[String; 2]>,
    /// Where each parameter is stored, after renaming.
    #[schemars(length(max = MAX_PATTERNS))]
    pub tensors: Vec<TensorRule>,
    /// Patterns of stored tensors that are not needed. Any other extra tensor is an error.
    #[schemars(length(max = MAX_PATTERNS))]
    pub ignore: Vec<String>,
    /// Patterns of stored tensors that take no part in training, and are copied into an export.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = MAX_PATTERNS))]
    pub carried: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub quantization: Option<Quantization>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

/// How some of the tensors are encoded. They are decoded as they are read.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Quantization {
    /// `NAME` holds 8-bit floats, and `NAME_scale_inv` what each block of them is multiplied by.
    Fp8 {
        /// A block's rows and columns; null for the whole matrix.
        #[serde(default)]
        #[schemars(inner(range(min = 1, max = MAX_SIZE)))]
        block: Option<[usize; 2]>,
    },
    /// `NAME_blocks` holds each matrix transposed, as 4-bit floats, and `NAME_scales` a power of two
    /// for every 32.
    Mxfp4 {},
    /// `NAME` holds two codes in each byte, and `NAME.absmax` and others what bitsandbytes decodes them by.
    Bitsandbytes {},
}

/// Maps a stored tensor to parameters, both ways. It covers the names themselves and their
/// `.weight` and `.bias`, as far as the model has them. `{n}` is a block's number, and `{e}` an
/// expert's. Where only the parameters have `{e}`, the tensor stacks the experts along a first axis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TensorRule {
    /// The stored name.
    pub name: String,
    /// The parameters that it holds, joined along their first axis.
    pub parameters: Vec<String>,
    /// Whether a matrix is stored as `[inputs, outputs]`.
    #[serde(default)]
    pub transposed: bool,
    /// Cuts each parameter into this many runs of rows, such as heads, and lets them take turns.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub interleaved: Option<usize>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl TensorRule {
    pub fn new(name: impl Into<String>, parameters: Vec<String>) -> Self {
        Self {
            name: name.into(),
            parameters,
            transposed: false,
            interleaved: None,
            unknown: UnknownFields::default(),
        }
    }
}

/// How `export` writes the model for transformers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Export {
    /// The names in `model.safetensors`.
    #[schemars(length(max = MAX_PATTERNS))]
    pub tensors: Vec<TensorRule>,
    /// Where the loaded model names its modules otherwise: pairs of a prefix of those names and
    /// what replaces it in an adapter. The first that fits applies.
    pub module_renames: Vec<[String; 2]>,
    /// The last name of modules that the loaded model fuses, as it does experts. An adapter covers
    /// all of them or none.
    pub fused_modules: Vec<String>,
    /// Whether the pretrained model's `carried` tensors belong in it.
    #[serde(skip_serializing_if = "is_default")]
    pub carries: bool,
    /// Where the loaded model stacks experts that `tensors` keep apart. An adapter goes by these.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = MAX_PATTERNS))]
    pub stacks: Vec<TensorRule>,
    /// The content of `config.json` and other JSON files, by plain file name.
    pub files: BTreeMap<String, Value>,
    /// Files that are written as they are, in place of any other of that name. Python files must
    /// be the pretrained model's own, and none is executed.
    pub copies: BTreeMap<String, String>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

const EXPORTED_FILES: [&str; 12] = [
    "added_tokens.json",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
];
const CODE_PREFIXES: [&str; 8] = [
    "config_",
    "configuration_",
    "image_preprocessing_",
    "image_processing_",
    "modeling_",
    "preprocessing_",
    "processing_",
    "tokenization_",
];

impl Export {
    /// Whether a file may have this name. Only those that transformers looks for may:
    /// Python would run a `sitecustomize.py` unasked.
    #[doc(hidden)]
    pub fn can_hold(name: &str) -> bool {
        let is_plain =
            |stem: &str| stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let is_code = |stem: &str| {
            is_plain(stem) && CODE_PREFIXES.iter().any(|prefix| stem.starts_with(prefix))
        };
        EXPORTED_FILES.contains(&name) || name.strip_suffix(".py").is_some_and(is_code)
    }
}
