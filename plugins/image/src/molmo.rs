//! Molmo's processor: overlapping crops, and its tokens around their lines.

use recipec_sdk::schema::{ImageProcessor, ImageStep, Overlap};
use recipec_sdk::{Code, Problem, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::settings::{OPENAI_MEAN, OPENAI_STD, field, unsupported};

pub fn is_described_by(config: &Map<String, Value>) -> bool {
    config.get("image_processor_type").is_some_and(|class| class == "MolmoImageProcessor")
}

fn setting<T: DeserializeOwned>(config: &Map<String, Value>, key: &str, usual: T) -> Result<T> {
    field(config, key, usual, |value| T::deserialize(value).ok())
}

pub fn steps(config: &Map<String, Value>, is_altered: bool) -> Result<ImageProcessor> {
    if is_altered {
        let problem = Problem::error(
            Code::UnsupportedModel,
            "Molmo's pictures are prepared in only one way, for its whole model",
        );
        return Err(problem.hint("use the `molmo` recipe").into());
    }
    let [height, width]: [u32; 2] = setting(config, "base_image_input_size", [336; 2])?;
    let patch_size = setting(config, "image_patch_size", 14)?;
    let side = Value::from(height.checked_div(patch_size).unwrap_or(0) / 2);
    let fixed = [
        ("image_padding_mask", true.into()),
        ("image_token_length_h", side.clone()),
        ("image_token_length_w", side),
        ("base_image_input_size", [width, width].into()),
    ];
    for (key, only) in fixed {
        if let Some(value) = config.get(key).filter(|value| **value != only) {
            return Err(unsupported(key, value).into());
        }
    }
    let overlap = Overlap::new(
        height,
        patch_size,
        setting(config, "overlap_margins", [4; 2])?,
        setting(config, "max_crops", 12)?,
    );
    let mut processor = ImageProcessor::default();
    processor.steps.push(ImageStep::OverlappingTiles(overlap));
    if setting(config, "do_normalize", true)? {
        processor.mean = setting(config, "image_mean", OPENAI_MEAN)?;
        processor.std = setting(config, "image_std", OPENAI_STD)?;
    }
    let prompt = &mut processor.prompt;
    [prompt.token, prompt.row_end, prompt.whole] =
        ["<im_patch>", "<im_col>", "<im_start>{tokens}<im_end>"].map(str::to_owned);
    Ok(processor)
}
