//! A processor's settings, with the defaults of its class in transformers.

use recipec_sdk::schema::{Filter, ImageProcessor};
use recipec_sdk::{Code, Problem, Result};
use serde_json::{Map, Value};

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
    LlavaNext,
    Idefics3,
    SmolVlm,
    Gemma3,
    Gemma4,
    Qwen2Vl,
    Pixtral,
}

/// The first of each kind is the one that is exported.
const CLASSES: [(&str, Kind); 11] = [
    ("CLIPImageProcessor", Kind::Clip),
    ("SiglipImageProcessor", Kind::Siglip),
    ("LlavaImageProcessor", Kind::Llava),
    ("LlavaNextImageProcessor", Kind::LlavaNext),
    ("Idefics3ImageProcessor", Kind::Idefics3),
    ("SmolVLMImageProcessor", Kind::SmolVlm),
    ("Gemma3ImageProcessor", Kind::Gemma3),
    ("Gemma4ImageProcessor", Kind::Gemma4),
    ("Qwen2VLImageProcessor", Kind::Qwen2Vl),
    ("Qwen2_5_VLImageProcessor", Kind::Qwen2Vl),
    ("PixtralImageProcessor", Kind::Pixtral),
];

impl Kind {
    pub fn of(config: &Map<String, Value>) -> Result<Self> {
        let class = config
            .get("image_processor_type")
            .or(config.get("feature_extractor_type"))
            .unwrap_or(&Value::Null);
        let name = class.as_str().unwrap_or_default().replace("FeatureExtractor", "ImageProcessor");
        let name = name.trim_end_matches("Fast").trim_end_matches("Pil");
        let known = CLASSES.iter().find(|(known, _)| *known == name);
        Ok(known.ok_or_else(|| unsupported("image_processor_type", class))?.1)
    }

    pub fn class(self) -> &'static str {
        CLASSES.iter().find(|(_, kind)| *kind == self).map_or("", |(class, _)| class)
    }

    pub fn is_like_idefics3(self) -> bool {
        matches!(self, Self::Idefics3 | Self::SmolVlm)
    }

    pub fn keeps_the_shape(self) -> bool {
        matches!(self, Self::Gemma4 | Self::Qwen2Vl | Self::Pixtral)
    }

    pub fn filter(self, config: &Map<String, Value>) -> Result<Filter> {
        let usual = match self {
            Self::Idefics3 | Self::SmolVlm => Filter::Lanczos,
            Self::Gemma3 => Filter::Bilinear,
            _ => Filter::Bicubic,
        };
        field(config, "resample", usual, |value| FILTERS.get(value.as_u64()? as usize).copied())
    }

    /// A processor without steps.
    pub fn normalisation(self, config: &Map<String, Value>) -> Result<ImageProcessor> {
        let [mean, std] = match self {
            Self::Siglip | Self::Idefics3 | Self::SmolVlm | Self::Gemma3 => [[0.5; 3]; 2],
            Self::Gemma4 => [[0.0; 3], [1.0; 3]],
            _ => [OPENAI_MEAN, OPENAI_STD],
        };
        let channels = |value: &Value| {
            value.as_f64().map(|all| [all; 3]).or(serde_json::from_value(value.clone()).ok())
        };
        let mut processor = ImageProcessor::default();
        processor.rescale = match flag(config, "do_rescale", true)? {
            true => field(config, "rescale_factor", 1.0 / 255.0, Value::as_f64)?,
            false => 1.0,
        };
        if flag(config, "do_normalize", self != Self::Gemma4)? {
            processor.mean = field(config, "image_mean", mean, channels)?;
            processor.std = field(config, "image_std", std, channels)?;
        }
        Ok(processor)
    }
}

pub fn unsupported(key: &str, value: &Value) -> Problem {
    Problem::error(Code::UnsupportedModel, format!("`{key}` = {value} is not supported"))
        .at(format!("preprocessor_config.json: {key}"))
        .hint("the processors are those of the families in docs/models.md, and tiles and patches are square")
}

/// Every key that is read for some class, or that changes no pixel. An option that is off is none.
pub fn refuse_unknown_keys(config: &Map<String, Value>) -> Result<()> {
    const KNOWN: &str = "auto_map base_image_input_size crop_size data_format default_to_square device \
        disable_grouping do_center_crop do_convert_rgb do_image_splitting do_normalize do_pad do_rescale \
        do_resize feature_extractor_type image_mean image_padding_mask image_patch_size \
        image_processor_type image_seq_len image_seq_length image_std image_token_length_h \
        image_token_length_w max_crops max_image_size overlap_margins processor_class resample \
        rescale_factor return_tensors size transformers_version aspect_ratio_setting image_grid_pinpoints max_pixels \
        max_soft_tokens merge_size min_pixels pan_and_scan_max_num_crops pan_and_scan_min_crop_size \
        pan_and_scan_min_ratio_to_activate patch_size pooling_kernel_size return_row_col_info \
        temporal_patch_size video_sampling";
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

pub fn flag(config: &Map<String, Value>, key: &str, default: bool) -> Result<bool> {
    field(config, key, default, Value::as_bool)
}

pub fn whole_number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

/// For a `max_pixels` that is below `least`.
pub fn too_few_pixels(least: u64) -> Problem {
    let message = format!("this model needs at least {least} pixels for a picture");
    Problem::error(Code::InvalidValue, message)
        .at("max_pixels")
        .hint(format!("use {least} or more"))
}

pub fn no_effect(name: &str, why: &str) -> Problem {
    Problem::error(Code::NoEffect, why).at(name).hint("leave it out")
}
