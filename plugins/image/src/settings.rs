//! A processor's settings, with the defaults of its class in transformers.

use recipec_sdk::schema::Filter;
use recipec_sdk::{Code, Problem, Result};
use serde_json::{Map, Value, json};

pub const OPENAI_MEAN: [f64; 3] = [0.48145466, 0.4578275, 0.40821073];
pub const OPENAI_STD: [f64; 3] = [0.26862954, 0.26130258, 0.27577711];
/// By Pillow's numbers.
const FILTERS: [Filter; 6] = [
    Filter::Nearest,
    Filter::Lanczos,
    Filter::Bilinear,
    Filter::Bicubic,
    Filter::Box,
    Filter::Hamming,
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Clip,
    Siglip,
    Llava,
    Idefics3,
}

impl Kind {
    pub fn class(self) -> &'static str {
        match self {
            Self::Clip => "CLIPImageProcessor",
            Self::Siglip => "SiglipImageProcessor",
            Self::Llava => "LlavaImageProcessor",
            Self::Idefics3 => "Idefics3ImageProcessor",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Size {
    Square(u32),
    Shortest(u32),
    Longest(u32),
}

pub struct Settings {
    pub kind: Kind,
    pub filter: Filter,
    pub size: Option<Size>,
    pub crop: Option<u32>,
    pub pads: bool,
    pub splits: bool,
    pub rescale: f64,
    pub mean: [f64; 3],
    pub std: [f64; 3],
    tile: Size,
}

pub fn unsupported(key: &str, value: &Value) -> Problem {
    Problem::error(Code::UnsupportedModel, format!("`{key}` = {value} is not supported"))
        .at(format!("preprocessor_config.json: {key}"))
        .hint("the processors are CLIP's, SigLIP's, LLaVA's, Idefics3's and Molmo's, with square tiles")
}

/// Every key that is read for some class, or that changes no pixel. An option that is off is none.
pub fn refuse_unknown_keys(config: &Map<String, Value>) -> Result<()> {
    const KNOWN: &str = "auto_map base_image_input_size crop_size data_format default_to_square device \
        disable_grouping do_center_crop do_convert_rgb do_image_splitting do_normalize do_pad do_rescale \
        do_resize feature_extractor_type image_mean image_padding_mask image_patch_size \
        image_processor_type image_seq_len image_seq_length image_std image_token_length_h \
        image_token_length_w max_crops max_image_size overlap_margins processor_class resample \
        rescale_factor return_tensors size transformers_version";
    let is_unknown = |(key, value): &(&String, &Value)| {
        !key.starts_with('_')
            && !value.is_null()
            && **value != false
            && !KNOWN.split(' ').any(|known| known == *key)
    };
    config.iter().find(is_unknown).map_or(Ok(()), |(key, value)| {
        let hint = "recipec does not know this key; if it changes nothing in transformers, remove it from a copy of the model";
        Err(unsupported(key, value).hint(hint).into())
    })
}

pub fn field<T>(
    config: &Map<String, Value>,
    key: &str,
    default: T,
    convert: impl Fn(&Value) -> Option<T>,
) -> Result<T> {
    let given = config.get(key).filter(|value| !value.is_null());
    given.map_or(Ok(default), |value| convert(value).ok_or_else(|| unsupported(key, value).into()))
}

/// `bare` is what a plain number means.
fn size(value: &Value, bare: fn(u32) -> Size) -> Option<Size> {
    let side = |value: &Value| value.as_u64()?.try_into().ok();
    match ["height", "width", "shortest_edge", "longest_edge"].map(|key| side(&value[key])) {
        [Some(height), Some(width), None, None] if height == width => Some(Size::Square(width)),
        [None, None, Some(side), None] => Some(Size::Shortest(side)),
        [None, None, None, Some(side)] => Some(Size::Longest(side)),
        _ => side(value).map(bare),
    }
}

impl Settings {
    pub fn read(config: &Map<String, Value>) -> Result<Self> {
        let class = config
            .get("image_processor_type")
            .or(config.get("feature_extractor_type"))
            .unwrap_or(&Value::Null);
        let name = class.as_str().unwrap_or_default().replace("FeatureExtractor", "ImageProcessor");
        let name = name.trim_end_matches("Fast").trim_end_matches("Pil");
        let kind = [Kind::Clip, Kind::Siglip, Kind::Llava, Kind::Idefics3]
            .into_iter()
            .find(|kind| kind.class() == name);
        let kind = kind.ok_or_else(|| unsupported("image_processor_type", class))?;
        let is_like_clip = matches!(kind, Kind::Clip | Kind::Llava);

        let flag = |key, default| field(config, key, default, Value::as_bool);
        let channels = |key, openai| {
            let convert = |value: &Value| {
                value.as_f64().map(|all| [all; 3]).or(serde_json::from_value(value.clone()).ok())
            };
            field(config, key, if is_like_clip { openai } else { [0.5; 3] }, convert)
        };
        let (usual_size, usual_filter, bare): (_, _, fn(u32) -> Size) = match kind {
            Kind::Clip | Kind::Llava => (224, Filter::Bicubic, Size::Shortest),
            Kind::Siglip => (224, Filter::Bicubic, Size::Square),
            Kind::Idefics3 => (1456, Filter::Lanczos, Size::Longest),
        };
        let square = |value: &Value| {
            if let Size::Square(side) = size(value, Size::Square)? { Some(side) } else { None }
        };
        let normalises = flag("do_normalize", true)?;
        Ok(Self {
            kind,
            filter: field(config, "resample", usual_filter, |value| {
                FILTERS.get(value.as_u64()? as usize).copied()
            })?,
            size: flag("do_resize", true)?.then_some(field(
                config,
                "size",
                bare(usual_size),
                |value| size(value, bare),
            )?),
            crop: flag("do_center_crop", is_like_clip)?.then_some(field(
                config,
                "crop_size",
                224,
                square,
            )?),
            pads: kind == Kind::Llava && flag("do_pad", false)?,
            splits: flag("do_image_splitting", true)?,
            rescale: if flag("do_rescale", true)? {
                field(config, "rescale_factor", 1.0 / 255.0, Value::as_f64)?
            } else {
                1.0
            },
            mean: if normalises { channels("image_mean", OPENAI_MEAN)? } else { [0.0; 3] },
            std: if normalises { channels("image_std", OPENAI_STD)? } else { [1.0; 3] },
            tile: field(config, "max_image_size", Size::Longest(364), |value| {
                size(value, Size::Longest)
            })?,
        })
    }

    pub fn tile_side(&self) -> Result<u32> {
        match self.tile {
            Size::Longest(side) => Ok(side),
            Size::Square(side) | Size::Shortest(side) => {
                Err(unsupported("max_image_size", &side.into()).into())
            }
        }
    }

    /// The settings whose defaults differ between classes, written out.
    pub fn as_stated(&self) -> impl Iterator<Item = (String, Value)> {
        let size = self.size.map(|size| match size {
            Size::Square(side) => json!({ "height": side, "width": side }),
            Size::Shortest(side) => json!({ "shortest_edge": side }),
            Size::Longest(side) => json!({ "longest_edge": side }),
        });
        let stated = [
            ("do_center_crop", json!(self.crop.is_some())),
            ("image_mean", json!(self.mean)),
            ("image_std", json!(self.std)),
        ];
        stated
            .into_iter()
            .chain(size.map(|size| ("size", size)))
            .map(|(key, value)| (key.to_owned(), value))
    }
}
