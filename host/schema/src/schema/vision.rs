use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::graph::Node;
use super::layers::{Activation, Attention};
use super::positions::Axis;
use super::unknown::{UnknownFields, is_default};
use super::{MAX_SIZE, default_init_std};

const MAX_SIDE: usize = 1 << 13;

/// An image encoder: a patch embedding, positions, and blocks that see the whole tile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Vision {
    /// The side of a tile, in pixels. Where tiles may have any size, that of a usual one.
    #[schemars(range(min = 1, max = MAX_SIDE))]
    pub image_size: usize,
    /// The side of a patch. Pixels beyond the last whole patch are not seen.
    #[schemars(range(min = 1, max = MAX_SIDE))]
    pub patch_size: usize,
    /// Whether the patch embedding has a bias.
    #[serde(default)]
    pub patch_bias: bool,
    /// Whether its weight is a matrix over a patch's rows, columns and channels, in place of a
    /// convolution's kernel.
    #[serde(default)]
    pub channels_last: bool,
    /// Gives that kernel an axis of so many frames, which all see the same picture.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = 16))]
    pub frames: Option<usize>,
    /// What is added to each patch for its place. With any but `learned`, tiles may have any size.
    #[serde(default, skip_serializing_if = "is_default")]
    pub patch_positions: PatchPositions,
    /// Whether a learned token comes before the patches.
    #[serde(default)]
    pub class_token: bool,
    /// Whether a norm comes before the blocks. A graph has `before` for it.
    #[serde(default)]
    pub input_norm: bool,
    pub blocks: Blocks,
    /// Whether the encoder lacks a final norm, even an unused one.
    #[serde(default)]
    pub without_final_norm: bool,
    #[serde(default)]
    pub features: Features,
    /// The standard deviation of fresh weights.
    #[serde(default = "default_init_std")]
    #[schemars(range(max = 100), extend("exclusiveMinimum" = 0))]
    pub init_std: f64,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Vision {
    pub fn new(image_size: usize, patch_size: usize, blocks: Blocks) -> Self {
        Self {
            image_size,
            patch_size,
            patch_bias: false,
            channels_last: false,
            frames: None,
            patch_positions: PatchPositions::default(),
            class_token: false,
            input_norm: false,
            blocks,
            without_final_norm: false,
            features: Features::default(),
            init_std: default_init_std(),
            unknown: UnknownFields::default(),
        }
    }

    pub fn patches_per_side(&self) -> usize {
        self.image_size / self.patch_size
    }

    /// The rows of one tile inside the blocks.
    pub fn positions(&self) -> usize {
        self.patches_per_side().pow(2) + usize::from(self.class_token)
    }

    /// The width of the rows that it gives the connector.
    pub fn feature_width(&self) -> usize {
        self.blocks.width.saturating_mul(1 + self.features.earlier_outputs.len())
    }

    pub fn used_layers(&self) -> usize {
        self.blocks.layers.saturating_sub(self.features.skipped_layers)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum PatchPositions {
    /// A table with a row for each patch of a tile.
    Learned {},
    /// The same table, stretched bilinearly from corner to corner of each tile.
    Interpolated {},
    /// The sum of a row for the patch's column and one for its row, from two tables in one tensor.
    ColumnsAndRows {
        /// The most patches along a side.
        #[schemars(range(min = 1, max = MAX_SIZE))]
        max_len: usize,
    },
    /// Nothing: the blocks have RoPE.
    None {},
}

impl Default for PatchPositions {
    fn default() -> Self {
        Self::Learned {}
    }
}

/// Which output of the encoder is used. Weights that take no part are kept for export only.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Features {
    /// How many of the last blocks are left out.
    #[schemars(range(max = MAX_SIZE))]
    pub skipped_layers: usize,
    /// Further outputs, each by how many of the last blocks it leaves out. They are laid beside
    /// the first, in this order.
    pub earlier_outputs: Vec<usize>,
    /// Whether the final norm, or a graph's `after`, is applied.
    pub final_norm: bool,
    /// Whether each tile's first row is dropped.
    pub drop_first: bool,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

/// Maps the encoder's rows to the decoder's width, and says how they sit among its tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Connector {
    /// Joins each square of this many patches a side into one row.
    #[schemars(range(min = 1, max = 64))]
    pub merge: usize,
    /// Joins them by attention, with their mean as the query, instead of laying them side by side.
    pub pooling: Option<Attention>,
    /// Whether patches that are all padding get one learned row added, and those partly so another.
    pub marks_padding: bool,
    /// With an activation there are two projections, and without it one.
    pub activation: Option<Activation>,
    /// Whether the projections have biases.
    pub bias: bool,
    /// Makes the projections a gated MLP of this inner width.
    #[schemars(range(min = 1, max = MAX_SIZE))]
    pub gated_ffn: Option<usize>,
    /// Whether its rows are added to their tokens' embeddings, instead of replacing them.
    pub adds: bool,
    /// Nodes in place of `pooling`, `marks_padding`, `activation`, `bias` and `gated_ffn`. Their
    /// input is the encoder's rows, square by square, and they end in one row for each square.
    #[serde(skip_serializing_if = "is_default")]
    pub graph: Option<Vec<Node>>,
    /// Nodes that `graph` publishes. The first is added to the pictures' tokens after the decoder's
    /// first layer, the second after the second, and so on.
    #[serde(skip_serializing_if = "is_default")]
    pub deepstack: Vec<String>,
    /// Whether it has a learned row for the token that ends each line of a `best_grid`.
    #[serde(skip_serializing_if = "is_default")]
    pub line_end: bool,
    /// Makes the decoder's RoPE multi-axis: what each pair that turns goes by. In text all three
    /// are equal, and after a picture they go on from its largest.
    #[serde(skip_serializing_if = "is_default")]
    pub rope_axes: Vec<Axis>,
    /// The decoder's layers in which a picture's tokens also see its later ones.
    #[serde(skip_serializing_if = "is_default")]
    pub bidirectional: Option<Bidirectional>,
    /// Whether its rows come in ahead of the decoder's `before`, instead of after it.
    #[serde(skip_serializing_if = "is_default")]
    pub enters_first: bool,
    /// The id that a picture's tokens have in the decoder's tables; null for their own.
    #[serde(skip_serializing_if = "is_default")]
    pub lookup_id: Option<u32>,
    #[serde(flatten)]
    #[schemars(skip)]
    unknown: UnknownFields,
}

impl Default for Connector {
    fn default() -> Self {
        Self {
            merge: 1,
            pooling: None,
            marks_padding: false,
            activation: None,
            bias: false,
            gated_ffn: None,
            adds: false,
            graph: None,
            deepstack: Vec::new(),
            line_end: false,
            rope_axes: Vec::new(),
            bidirectional: None,
            enters_first: false,
            lookup_id: None,
            unknown: UnknownFields::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Bidirectional {
    AllLayers,
    WindowedLayers,
}
