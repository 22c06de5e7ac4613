//! What `--set` can change.

use recipec_recipe_common::sight::Size;
use recipec_recipe_common::templates::Template;
use recipec_recipe_common::{MAX, Rates, Sizes, Tuning};
use recipec_sdk::schema::{DeepGray, Orientation};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Default, Deserialize, JsonSchema)]
pub struct Parameters {
    /// 1 trains the connector, and 2 the language model too; 2 with `model`, else 1.
    #[schemars(range(min = 1, max = 2))]
    pub stage: Option<u32>,
    #[serde(flatten)]
    pub tuning: Tuning,
    /// `plain` to align a new connector; else the model's own, or `v1` if it has none.
    pub template: Option<Template>,
    /// Tokens to add to the tokenizer. Their rows train, under LoRA too.
    pub special_tokens: Option<Vec<String>>,
    /// Whether an Idefics3 or SmolVLM model cuts pictures into tiles; as its processor says unless set.
    pub tiling: Option<bool>,
    /// The most pixels that a picture, or its grid of tiles, is given; as its processor says unless set.
    #[schemars(range(min = 1, max = 268_435_456))]
    pub max_pixels: Option<u32>,
    /// Whether to centre pictures on a square instead of cropping or stretching them.
    pub pad: Option<bool>,
    /// Whether pictures are turned as their EXIF data says; `upright` unless set.
    pub orientation: Option<Orientation>,
    /// How 16-bit grey pictures become 8-bit; `scale` unless set, and `clip` is as in Pillow.
    pub deep_gray: Option<DeepGray>,
    /// The most tokens in one sample; 2048 unless set.
    #[schemars(range(min = 1, max = MAX))]
    pub seq_len: Option<usize>,
    /// Whether a sample is as many conversations as fit in `seq_len`; not unless set.
    pub packing: Option<bool>,
    /// The weight of the experts' balancing loss; as the model says unless set.
    #[schemars(range(min = 0, max = 1000))]
    pub balance: Option<f64>,
    /// Dropout in the language model; as its config says unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub dropout: Option<f64>,
    #[serde(flatten)]
    pub rates: Rates,
    /// The size of the parts that start fresh; `tiny` unless set.
    pub size: Option<Size>,
    #[serde(flatten)]
    pub sizes: Sizes,
}
