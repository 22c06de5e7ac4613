//! What `--set` can change.

use recipec_sdk::schema::{DeepGrey, Orientation};
use schemars::JsonSchema;
use serde::Deserialize;

const MAX: usize = 1 << 24;

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// 1 trains the connector, and 2 the language model too; 2 with `model`, else 1.
    #[schemars(range(min = 1, max = 2))]
    pub stage: Option<u32>,
    /// The parts or parameters that do not train, in place of the stage's choice.
    pub freeze: Option<Vec<String>>,
    /// `plain` to align a new connector; else the model's own, or `v1` if it has none.
    pub template: Option<Template>,
    /// Whether an Idefics3 model cuts pictures into tiles; as its processor says unless set.
    pub tiling: Option<bool>,
    /// Whether to centre pictures on a square instead of cropping or stretching them.
    pub pad: Option<bool>,
    /// Whether pictures are turned as their EXIF data says; `upright` unless set.
    pub orientation: Option<Orientation>,
    /// How 16-bit grey pictures become 8-bit; `clip`, as in Pillow, unless set.
    pub deep_grey: Option<DeepGrey>,
    /// The most tokens in one sample; 2048 unless set.
    #[schemars(range(min = 1, max = MAX))]
    pub seq_len: Option<usize>,
    /// Dropout in the language model; as its config says unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: Option<f64>,
    /// Multiplies the image encoder's learning rate.
    #[schemars(range(min = 0))]
    pub vision_lr_scale: Option<f64>,
    /// Multiplies the connector's learning rate.
    #[schemars(range(min = 0))]
    pub connector_lr_scale: Option<f64>,
    /// Multiplies the language model's learning rate.
    #[schemars(range(min = 0))]
    pub decoder_lr_scale: Option<f64>,
    /// The size of the parts that start fresh; `tiny` unless set.
    pub size: Option<Size>,
    /// The number of blocks in a fresh language model.
    #[schemars(range(min = 1, max = 4096))]
    pub layers: Option<usize>,
    /// Its width.
    #[schemars(range(min = 1, max = MAX))]
    pub width: Option<usize>,
    /// Its MLP's inner width.
    #[schemars(range(min = 1, max = MAX))]
    pub ffn: Option<usize>,
    /// Its attention heads.
    #[schemars(range(min = 1, max = 4096))]
    pub heads: Option<usize>,
    /// Its key and value heads.
    #[schemars(range(min = 1, max = 4096))]
    pub kv_heads: Option<usize>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Template {
    Model,
    Plain,
    V1,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Tiny,
    Mini,
    Small,
}

/// The shape of both fresh parts.
pub struct Preset {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub image_size: usize,
    pub patch_size: usize,
}

impl Size {
    pub fn preset(self) -> Preset {
        let (layers, width, heads, image_size, patch_size) = match self {
            Self::Tiny => (2, 64, 4, 32, 8),
            Self::Mini => (4, 128, 4, 64, 8),
            Self::Small => (12, 768, 12, 224, 16),
        };
        Preset { layers, width, heads, image_size, patch_size }
    }
}
