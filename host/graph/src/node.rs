//! One operation of the lowered graph.

use recipec_schema::schema::{Activation, Axis, Mlp, NormKind, RopeFactors, RopeScaling};

/// A node's place in the graph, which also stands for its result.
pub type ValueId = usize;

/// What the rows of a value are. Values combine number by number only if theirs are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// The decoder's tokens.
    Tokens,
    /// Those of them whose next token is predicted.
    Predicting,
    /// The encoder's tokens.
    Source,
    /// The patches of each tile.
    Patches,
    /// The same, after any class token.
    Tiles,
    /// Those of them that reach the connector, square by square.
    Features,
    /// One for each token that a picture takes.
    PictureTokens,
    /// Too few to cost anything.
    Few,
}

impl Rows {
    pub(crate) fn described(self) -> &'static str {
        match self {
            Self::Tokens => "the decoder's tokens",
            Self::Predicting => "the tokens that reach the head",
            Self::Source => "the encoder's tokens",
            Self::Patches | Self::Tiles => "the image encoder's patches",
            Self::Features => "the patches of each square",
            Self::PictureTokens => "a picture's tokens",
            Self::Few => "a table's entries",
        }
    }
}

/// A list of row numbers that follows from a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Index {
    /// The id of each token, or 0 where it is not below `limit`.
    Ids { rows: Rows, limit: usize },
    /// The other ids, less `limit`.
    ExtraIds { limit: usize },
    /// Each token's row among all tokens and then those others.
    WithExtraIds { limit: usize },
    /// Each row's place in its sequence.
    Positions(Rows),
    /// The bucket of each distance that the longest sequence has.
    Distances { rows: Rows, buckets: usize, max_distance: usize },
    /// Each patch's column.
    Columns,
    /// Each patch's row, plus `offset`.
    Lines { offset: usize },
    /// Only row 0.
    First,
    /// For each tile row 0, and then its patches, which follow that row.
    WithClassToken,
    /// The rows of the tiles that reach the connector.
    Features,
    /// The square of each of those.
    Squares,
    /// Those of them that hold padding.
    Padded,
    /// For each of those, 1 if it also holds some picture.
    PaddingKinds,
    /// The tokens that pictures take.
    PictureTokens,
    /// Each token's row among all tokens and then the pictures' rows.
    WithPictures,
    /// Row 0, for each token that ends a line of a picture.
    LineEnds,
    /// Each token's row among all tokens and then those.
    WithLineEnds,
    /// The tokens that reach the head.
    Predicting,
}

/// Which keys of its sequence a query sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mask {
    Full,
    /// Its own and the earlier ones, up to `window` in all.
    Causal {
        window: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormSettings {
    pub kind: NormKind,
    pub eps: f64,
    /// Added to the weight, in f32.
    pub offset: f32,
}

impl NormSettings {
    pub fn new(kind: NormKind, eps: f64) -> Self {
        Self { kind, eps, offset: 0.0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ActivationSettings {
    pub function: Activation,
    /// Caps the input. The factor is then clamped to ± this, and 1 is added to it.
    pub limit: Option<f32>,
}

impl From<Activation> for ActivationSettings {
    fn from(function: Activation) -> Self {
        Self { function, limit: None }
    }
}

impl From<&Mlp> for ActivationSettings {
    fn from(mlp: &Mlp) -> Self {
        Self { function: mlp.activation, limit: mlp.limit.map(|limit| limit as f32) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrenceSettings {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether a write first takes away what the state already gives for its key.
    pub is_delta_rule: bool,
}

/// What the angles of rotary positions are made from.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeTable {
    pub rows: Rows,
    pub head_dim: usize,
    pub rotary_dim: usize,
    pub is_interleaved: bool,
    pub base: f64,
    pub scaling: Option<RopeScaling>,
    pub factors: Option<RopeFactors>,
    /// Of each pair; empty if all go by the row's place in its sequence.
    pub axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionSettings {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub scale: f32,
    pub softcap: Option<f32>,
    pub has_sinks: bool,
    pub mask: Mask,
    /// Among patches: the side of the squares that see each other.
    pub window_side: Option<usize>,
    /// Among tokens: whether those of a picture also see its later ones.
    pub sees_pictures_whole: bool,
    pub dropout: f64,
    pub keys: Rows,
}

/// A `site` tells one dropout's masks from the others'.
#[derive(Clone, Debug)]
pub enum Op {
    /// The pixels of each patch.
    Pixels,
    /// Rows of a parameter. That of `padding_id` gets no gradient.
    Lookup {
        table: String,
        index: Index,
        padding_id: Option<u32>,
    },
    /// For each patch, a mix of the four nearest rows of a square table.
    Interpolate {
        table: String,
    },
    /// Rows of its inputs, which are numbered one after the other.
    Gather(Index),
    /// Adds each row to the one that the index names, in a matrix of zeros.
    ScatterAdd(Index),
    /// The same numbers, in rows of the node's width.
    Reshape,
    Linear,
    /// Over each run of `group` numbers. Without a weight, it runs with one of zeros.
    Norm {
        settings: NormSettings,
        group: usize,
        has_weight: bool,
    },
    Weight,
    /// Times the second input, if there is one.
    Activation(Activation),
    Add,
    Scale(f32),
    StoredScale,
    Clamp,
    Standardize,
    ScaleByPosition {
        beta: f32,
        length: usize,
    },
    Dropout {
        probability: f64,
        site: String,
    },
    Slice {
        heads: usize,
        start: usize,
    },
    Join {
        heads: usize,
    },
    /// As a product with a constant matrix.
    Repeat {
        times: usize,
    },
    Convolution {
        taps: usize,
    },
    /// Of queries, keys, values, step sizes and perhaps strengths.
    Recurrence(RecurrenceSettings),
    Rope(RopeTable),
    /// Of queries, keys, values and perhaps a bias.
    Attention {
        settings: AttentionSettings,
        site: String,
    },
    /// Of its rows, and perhaps the router's logits.
    Experts {
        mlp: Mlp,
        site: String,
        /// Whether any of the experts' matrices is in four bits.
        is_quantized: bool,
    },
}

/// Which of its inputs a node keeps for its backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Keeps {
    #[default]
    Nothing,
    Inputs,
    /// For a weight's gradient. The CPU makes it again instead, where that is cheap.
    InputIfTrained,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    /// For each row, forward and backward.
    pub flops: f64,
    /// For each query and key that it sees.
    pub flops_per_pair: f64,
    pub keeps: Keeps,
    pub keeps_output_on_gpu: bool,
    /// The numbers that it keeps for each row besides, on the CPU and on a GPU.
    pub kept_inside: [f64; 2],
    /// The most numbers that a row has on the way, if that is not at the end.
    pub inner_width: usize,
    /// The numbers that a row needs besides, while the backward pass is at this node.
    pub passing: f64,
    /// And those on a GPU alone, counted in bf16.
    pub passing_on_gpu: f64,
    /// Whether the CPU makes its result again instead of keeping it.
    pub is_cheap: bool,
}

#[derive(Clone, Debug)]
pub struct Node {
    /// What the names of its parameters start with.
    pub name: String,
    pub op: Op,
    pub inputs: Vec<ValueId>,
    pub rows: Rows,
    pub width: usize,
    /// Whether a parameter of its own is.
    pub is_trained: bool,
    /// Whether it, or a node that feeds it, is trained.
    pub(crate) needs_gradient: bool,
    pub(crate) cost: Cost,
}

impl Node {
    pub(crate) fn new(op: Op, inputs: &[ValueId], rows: Rows, width: usize) -> Self {
        Self {
            name: String::new(),
            op,
            inputs: inputs.to_vec(),
            rows,
            width,
            is_trained: false,
            needs_gradient: false,
            cost: Cost::default(),
        }
    }
}
