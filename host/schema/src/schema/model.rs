use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::positions::Positions;
use super::unknown::{UnknownFields, is_default};
use super::vision::{Connector, Vision};
use super::weights::{Export, Part, Pretrained, Quantization};
use super::{MAX_PATTERNS, MAX_SIZE, default_init_std};

/// A model, described as building blocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Model {
    /// The image encoder, in a model that sees.
    #[serde(default)]
    pub vision: Option<Vision>,
    /// Joins the image encoder to the decoder.
    #[serde(default)]
    pub connector: Option<Connector>,
    /// Reads a source text, which each block of the decoder then attends to.
    #[serde(default)]
    pub encoder: Option<Encoder>,
    pub decoder: Decoder,
    /// Low-rank adapters beside some projections.
    #[serde(default)]
    pub lora: Option<Lora>,
    /// Keeps the frozen projections' weights in four bits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub quantize: Option<Quantize>,
    /// Where parts get their weights. The others start fresh.
    #[serde(default)]
    #[schemars(length(max = 4))]
    pub pretrained: Vec<Pretrained>,
    /// Patterns of the parameters that are not trained, as in `optimizer.groups`. Adapters always train.
    #[serde(default)]
    #[schemars(length(max = MAX_PATTERNS))]
    pub frozen: Vec<String>,
    /// Null if transformers has no such architecture.
    #[serde(default)]
    pub export: Option<Export>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Model {
    pub fn new(decoder: Decoder) -> Self {
        Self {
            vision: None,
            connector: None,
            encoder: None,
            decoder,
            lora: None,
            quantize: None,
            pretrained: Vec::new(),
            frozen: Vec::new(),
            export: None,
            unknown: UnknownFields::default(),
        }
    }

    /// The rows that one tile gives the decoder.
    pub fn tokens_per_tile(&self) -> usize {
        self.vision.as_ref().zip(self.connector.as_ref()).map_or(0, |(vision, connector)| {
            vision.positions().saturating_sub(vision.features.drop_first.into())
                / connector.merge.pow(2)
        })
    }

    /// The numbers that its export copies from the pretrained model, without their being loaded.
    #[doc(hidden)]
    pub fn carried_parameters(&self) -> u64 {
        let carries = self.export.as_ref().is_none_or(|export| export.carries);
        self.pretrained.first().filter(|_| carries).map_or(0, |source| source.carried_parameters)
    }

    /// Whether it goes on training the adapters of an `earlier` run that it starts from. Merged into
    /// 4-bit weights and quantized again, they would mostly be rounded away.
    #[doc(hidden)]
    pub fn continues(&self, earlier: &Self) -> bool {
        self.quantize.is_some() && earlier.quantize.is_some()
    }

    /// Whether some of its pretrained weights are bitsandbytes'.
    pub fn is_stored_in_four_bits(&self) -> bool {
        let mut stored = self.pretrained.iter().flat_map(|weights| &weights.stored);
        stored.any(|stored| stored.quantization == Some(Quantization::Bitsandbytes {}))
    }

    /// The parts that it has.
    pub fn parts(&self) -> Vec<Part> {
        let present =
            [self.vision.is_some(), self.connector.is_some(), self.encoder.is_some(), true];
        let all = [Part::Vision, Part::Connector, Part::Encoder, Part::Decoder];
        all.into_iter()
            .zip(present)
            .filter_map(|(part, is_there)| is_there.then_some(part))
            .collect()
    }
}

/// Embedding, blocks that see the whole source, and a final norm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Encoder {
    /// Rows of its own embedding; null shares the decoder's.
    #[serde(default)]
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub vocab_size: Option<usize>,
    pub positions: Positions,
    /// Dropout on the embeddings.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub embedding_dropout: f64,
    pub blocks: Blocks,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Encoder {
    pub fn new(vocab_size: Option<usize>, positions: Positions, blocks: Blocks) -> Self {
        Self {
            vocab_size,
            positions,
            embedding_dropout: 0.0,
            blocks,
            unknown: UnknownFields::default(),
        }
    }

    pub fn set_dropout(&mut self, probability: f64) {
        self.embedding_dropout = probability;
        self.blocks.set_dropout(probability);
    }
}

/// Adds `alpha / rank × lora_b × lora_a` to each targeted weight. `lora_b` starts at zero.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Lora {
    /// The inner width of each adapter.
    #[schemars(range(min = 1, max = 65_536))]
    pub rank: usize,
    /// Divided by the rank, it scales each adapter's output.
    #[schemars(range(max = 1e6), extend("exclusiveMinimum" = 0))]
    pub alpha: f64,
    /// Patterns of the projections inside blocks that get an adapter, as in `optimizer.groups`.
    /// `all-linear` stands for those of all pretrained parts, in blocks or not.
    #[schemars(length(max = MAX_PATTERNS))]
    pub targets: Vec<String>,
    /// Patterns of parameters that train whole, although `frozen` covers them.
    #[serde(default)]
    #[schemars(length(max = MAX_PATTERNS))]
    pub modules_to_save: Vec<String>,
    /// Dropout on each adapter's input.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// An input that holds a peft adapter to start from. `build` then writes `targets` and adds to
    /// `modules_to_save`, from its tensors.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adapter: Option<String>,
}

impl Lora {
    pub const ALL_LINEAR: &str = "all-linear";

    pub fn new(rank: usize, alpha: f64, targets: Vec<String>) -> Self {
        Self { rank, alpha, targets, modules_to_save: Vec::new(), dropout: 0.0, adapter: None }
    }

    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }
}

/// The host writes the lists, from how the weights are stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Quantize {
    /// NormalFloat, in bitsandbytes' blocks of 64, whose scales are quantized too.
    pub kind: QuantizeKind,
    /// The weights whose scales stay in f32.
    pub plain_scales: BTreeSet<String>,
    /// The weights that are left as they are.
    pub unquantized: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum QuantizeKind {
    #[default]
    Nf4,
}

/// A causal language model: embedding, blocks, final norm and head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Decoder {
    /// Rows of the embedding and the head. Rows beyond the tokenizer's ids are padding.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub vocab_size: usize,
    /// How many of those rows stored weights lack. They start as the mean of the others.
    #[serde(default)]
    #[schemars(range(max = MAX_SIZE))]
    pub added_rows: usize,
    /// Rows of a second table, for ids from `vocab_size` on. They are read, and never predicted.
    #[serde(default)]
    #[schemars(range(max = MAX_SIZE))]
    pub input_only_rows: usize,
    /// An id whose embedding learns nothing from being looked up, as with PyTorch's `padding_idx`.
    #[serde(default)]
    pub padding_id: Option<u32>,
    pub positions: Positions,
    /// Dropout on the embeddings.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub embedding_dropout: f64,
    pub blocks: Blocks,
    /// Whether the head shares the embedding's weights.
    #[serde(default)]
    pub tied_head: bool,
    /// Multiplies what the head is given; null for 1.
    #[serde(default)]
    #[schemars(range(max = 1e6), extend("exclusiveMinimum" = 0))]
    pub head_scale: Option<f64>,
    /// Turns each logit x into softcap × tanh(x / softcap); null for none.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1e-3, max = 1e3))]
    pub logit_softcap: Option<f64>,
    /// The standard deviation of fresh weights. Projections into the residual stream divide it
    /// by √(2 × layers).
    #[serde(default = "default_init_std")]
    #[schemars(range(max = 100), extend("exclusiveMinimum" = 0))]
    pub init_std: f64,
    /// A note for plugins on where the description came from. The host does not read it.
    #[serde(default)]
    pub family: Option<String>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Decoder {
    pub fn new(vocab_size: usize, positions: Positions, blocks: Blocks) -> Self {
        Self {
            vocab_size,
            added_rows: 0,
            input_only_rows: 0,
            padding_id: None,
            positions,
            embedding_dropout: 0.0,
            blocks,
            tied_head: false,
            head_scale: None,
            logit_softcap: None,
            init_std: default_init_std(),
            family: None,
            unknown: UnknownFields::default(),
        }
    }

    /// Sets the dropout on embeddings, attention weights and residual branches.
    pub fn set_dropout(&mut self, probability: f64) {
        self.embedding_dropout = probability;
        self.blocks.set_dropout(probability);
    }

    /// Grows the embedding and the head, if they have fewer rows than a tokenizer has ids.
    pub fn make_room_for(&mut self, ids: usize) {
        let added = ids.saturating_sub(self.vocab_size + self.input_only_rows);
        self.vocab_size += added;
        self.added_rows += added;
    }
}
