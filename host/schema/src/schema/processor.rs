use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::unknown::is_default;

const MAX_SIDE: u32 = 1 << 13;

/// Turns a picture into tiles of numbers, and into the text that stands for them in a prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ImageProcessor {
    /// `upright` applies the file's EXIF orientation.
    pub orientation: Orientation,
    /// How transparency becomes RGB: `drop` ignores it, and `white` shows white through it.
    pub alpha: Alpha,
    /// How 16-bit grey becomes 8 bits: `clip` makes all above 255 white, as Pillow does, and
    /// `scale` keeps the high byte.
    pub deep_gray: DeepGray,
    /// Applied in order to the 8-bit RGB picture, rounding as Pillow does.
    pub steps: Vec<ImageStep>,
    /// Multiplies each 8-bit value.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub rescale: f64,
    /// Then subtracted from each channel.
    pub mean: [f64; 3],
    /// Then divides each channel.
    pub std: [f64; 3],
    pub prompt: ImagePrompt,
    /// The `preprocessor_config.json` that means the same, for export.
    pub config: Map<String, Value>,
}

impl Default for ImageProcessor {
    fn default() -> Self {
        Self {
            orientation: Orientation::Upright,
            alpha: Alpha::Drop,
            deep_gray: DeepGray::Clip,
            steps: Vec::new(),
            rescale: 1.0 / 255.0,
            mean: [0.0; 3],
            std: [1.0; 3],
            prompt: ImagePrompt::default(),
            config: Map::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Orientation {
    Upright,
    Stored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Alpha {
    Drop,
    White,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum DeepGray {
    Clip,
    Scale,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum ImageStep {
    /// Stretches to a square.
    Resize(Resampling),
    /// Scales the shorter side to `size`, and rounds the other down.
    ShortestEdge(Resampling),
    /// Scales the longer side to `size`, and makes the other even.
    LongestEdge(Resampling),
    /// Centres the picture on a square.
    Pad {
        /// The RGB colour around it.
        fill: [u8; 3],
    },
    /// Cuts a square from the centre, with black where the picture is smaller.
    Crop {
        /// Its side.
        #[schemars(range(min = 1, max = MAX_SIDE))]
        size: u32,
    },
    /// Stretches to a whole number of tiles, cuts them out, and adds the whole picture as a last
    /// tile. It must be the last step.
    Tile(Resampling),
    /// Gives the whole picture as a first tile, and then a grid of tiles that overlap. Each is
    /// fitted with its shape kept, in floating point, and padded with black. It must be the only step.
    OverlappingTiles(Overlap),
    /// Gives the whole picture as a first tile. Then fits it into the grid that keeps most of its
    /// pixels, on black, and cuts that into tiles. The decoder gets the grid's lines without the
    /// padding. It must be the only step.
    BestGrid {
        /// The side of a tile, in pixels.
        #[schemars(range(min = 1, max = MAX_SIDE))]
        size: u32,
        /// Pillow's filter of that name.
        filter: Filter,
        /// The rows and columns of each grid.
        #[schemars(length(min = 1, max = 256))]
        grids: Vec<[u8; 2]>,
    },
    /// Rounds each side to a multiple, and scales to stay within a budget. A picture that is over
    /// 200 times as long as it is wide is refused.
    WithinBudget {
        /// Of each side, in pixels.
        #[schemars(range(min = 1, max = MAX_SIDE))]
        multiple: u32,
        /// A smaller picture grows.
        min_pixels: u32,
        /// A larger one shrinks.
        #[schemars(range(min = 1))]
        max_pixels: u32,
        /// Pillow's filter of that name.
        filter: Filter,
    },
    /// Scales to as many pixels as a budget allows, with each side rounded down to a multiple.
    FillBudget {
        /// Of each side, in pixels.
        #[schemars(range(min = 1, max = MAX_SIDE))]
        multiple: u32,
        /// The budget.
        #[schemars(range(min = 1))]
        pixels: u32,
        /// Pillow's filter of that name.
        filter: Filter,
    },
    /// Shrinks a longer side to `size`, and stretches each side to the next multiple.
    WithinSide {
        /// Of each side, in pixels.
        #[schemars(range(min = 1, max = MAX_SIDE))]
        multiple: u32,
        /// In pixels.
        #[schemars(range(min = 1, max = MAX_SIDE))]
        size: u32,
        /// Pillow's filter of that name.
        filter: Filter,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Overlap {
    /// The side of a tile, in pixels.
    #[schemars(range(min = 1, max = MAX_SIDE))]
    pub size: u32,
    /// The side of a patch, in pixels.
    #[schemars(range(min = 1, max = MAX_SIDE))]
    pub patch_size: u32,
    /// The patches before and after a tile's own, which the decoder gets from its neighbours.
    pub margins: [u32; 2],
    /// The most tiles in the grid.
    #[schemars(range(min = 1, max = 256))]
    pub max_tiles: u32,
}

impl Overlap {
    pub fn new(size: u32, patch_size: u32, margins: [u32; 2], max_tiles: u32) -> Self {
        Self { size, patch_size, margins, max_tiles }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Resampling {
    /// In pixels.
    #[schemars(range(min = 1, max = MAX_SIDE))]
    pub size: u32,
    /// Pillow's filter of that name.
    pub filter: Filter,
}

impl Resampling {
    pub fn new(size: u32, filter: Filter) -> Self {
        Self { size, filter }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(target_family = "wasm", non_exhaustive)]
pub enum Filter {
    Nearest,
    Box,
    Bilinear,
    Hamming,
    Bicubic,
    Lanczos,
}

/// The text that replaces a picture's token in a prompt. `{tokens}` is that token, repeated for
/// each row that a tile gives the decoder. Overlapping tiles give two `whole`s, the picture and the
/// grid, whose `{tokens}` come in lines that each end in `row_end`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ImagePrompt {
    /// The added token that a picture's rows take the place of.
    pub token: String,
    /// What a chat template writes for a picture; null for `token`.
    #[serde(skip_serializing_if = "is_default")]
    pub marker: Option<String>,
    /// Between the lines of a tile's `{tokens}`.
    #[serde(skip_serializing_if = "is_default")]
    pub line_break: String,
    /// For each tile of a grid, with `{row}` and `{column}` counted from 1.
    pub tile: String,
    /// After each row of a grid.
    pub row_end: String,
    /// After the grid.
    pub grid_end: String,
    /// For the whole picture.
    pub whole: String,
}

impl Default for ImagePrompt {
    fn default() -> Self {
        let [token, tile, row_end, grid_end, whole] =
            ["<image>", "{tokens}", "", "", "{tokens}"].map(str::to_owned);
        Self { token, marker: None, line_break: String::new(), tile, row_end, grid_end, whole }
    }
}

impl ImagePrompt {
    pub fn marker(&self) -> &str {
        self.marker.as_ref().unwrap_or(&self.token)
    }
}
