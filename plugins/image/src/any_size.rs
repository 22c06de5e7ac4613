//! The processors that keep a picture's shape: Qwen's, Gemma 4's and Pixtral's.

use recipec_sdk::Result;
use recipec_sdk::schema::{ImageProcessor, ImagePrompt, ImageStep};
use serde_json::{Map, Value, json};

use crate::files::{self, PROCESSOR, token};
use crate::options::Options;
use crate::settings::{Kind, field, flag, no_effect, too_few_pixels, unsupported, whole_number};

type Config = Map<String, Value>;

/// Gemma 4's processor takes no other budgets.
const SOFT_TOKENS: [u32; 5] = [70, 140, 280, 560, 1120];

pub fn describe(kind: Kind, options: &Options, config: &mut Config) -> Result<ImageProcessor> {
    for (name, value) in [("tiling", options.tiling), ("pad", options.pad)] {
        if value == Some(true) {
            return Err(
                no_effect(name, "this model takes a picture whole, in its own shape").into()
            );
        }
    }
    if !flag(config, "do_resize", true)? {
        return Err(unsupported("do_resize", &false.into()).into());
    }
    let mut processor = kind.normalisation(config)?;
    let step = match kind {
        Kind::Gemma4 => gemma4(config, options.max_pixels, &mut processor)?,
        Kind::Pixtral => pixtral(config, options.max_pixels, &mut processor.prompt)?,
        _ => qwen(config, options.max_pixels, &mut processor.prompt)?,
    };
    processor.steps.push(step);
    if options.tower_only {
        processor.prompt = ImagePrompt::default();
    }
    config.insert("image_processor_type".into(), kind.class().into());
    Ok(processor)
}

fn side(value: &Value) -> Option<u32> {
    whole_number(value).filter(|side| (1..=128).contains(side))
}

fn qwen(config: &mut Config, cap: Option<u32>, prompt: &mut ImagePrompt) -> Result<ImageStep> {
    let multiple = field(config, "patch_size", 14, side)? * field(config, "merge_size", 2, side)?;
    let size = field(config, "size", Config::new(), |size| size.as_object().cloned())?;
    let bound = |key, edge, usual| {
        field(config, key, field(&size, edge, usual, whole_number)?, whole_number)
    };
    let mut min_pixels = bound("min_pixels", "shortest_edge", 56 * 56)?;
    let mut max_pixels = bound("max_pixels", "longest_edge", 28 * 28 * 1280)?;
    if let Some(cap) = cap.filter(|&cap| cap < max_pixels) {
        if cap < multiple.pow(2) {
            return Err(too_few_pixels(multiple.pow(2).into()).into());
        }
        // Growing rounds both sides up, which must not take a usual picture past the cap.
        (min_pixels, max_pixels) = (min_pixels.min(cap / 4).max(multiple.pow(2)), cap);
        config.insert("size".into(), json!({ "shortest_edge": min_pixels, "longest_edge": cap }));
        config
            .extend([("min_pixels".into(), min_pixels.into()), ("max_pixels".into(), cap.into())]);
    }
    prompt.token = token(config, "image_token", "<|image_pad|>");
    Ok(ImageStep::WithinBudget {
        multiple,
        min_pixels,
        max_pixels,
        filter: Kind::Qwen2Vl.filter(config)?,
    })
}

fn gemma4(
    config: &mut Config,
    cap: Option<u32>,
    processor: &mut ImageProcessor,
) -> Result<ImageStep> {
    let multiple =
        field(config, "patch_size", 16, side)? * field(config, "pooling_kernel_size", 3, side)?;
    let pixels_of = |tokens: u32| tokens.saturating_mul(multiple.pow(2));
    let known = |value: &Value| whole_number(value).filter(|tokens| SOFT_TOKENS.contains(tokens));
    let mut tokens = field(config, "max_soft_tokens", 280, known)?;
    if let Some(cap) = cap.filter(|&cap| cap < pixels_of(tokens)) {
        let fitting = SOFT_TOKENS.into_iter().rfind(|&tokens| pixels_of(tokens) <= cap);
        tokens = fitting.ok_or_else(|| too_few_pixels(pixels_of(SOFT_TOKENS[0]).into()))?;
        config.insert("max_soft_tokens".into(), tokens.into());
    }
    // The model itself turns each number x into 2x - 1.
    processor.std = processor.std.map(|std| std / 2.0);
    processor.mean = [0, 1, 2].map(|channel| processor.mean[channel] + processor.std[channel]);
    processor.prompt.token = token(config, "image_token", "<|image|>");
    processor.prompt.whole = token(config, "boi_token", "<|image>")
        + "{tokens}"
        + &token(config, "eoi_token", "<image|>");
    Ok(ImageStep::FillBudget {
        multiple,
        pixels: pixels_of(tokens),
        filter: Kind::Gemma4.filter(config)?,
    })
}

fn pixtral(config: &mut Config, cap: Option<u32>, prompt: &mut ImagePrompt) -> Result<ImageStep> {
    if flag(config, "do_center_crop", false)? {
        return Err(unsupported("do_center_crop", &true.into()).into());
    }
    // The outer processor's patches override the image processor's.
    let outer = |key: &str, usual| match &files::other(config, PROCESSOR)[key] {
        Value::Null => Ok(usual),
        stated => {
            side(stated).ok_or_else(|| unsupported(key, stated).at(format!("{PROCESSOR}: {key}")))
        }
    };
    let multiple = outer("patch_size", 16)? * outer("spatial_merge_size", 1)?;
    let longest = |size: &Value| {
        whole_number(&size["longest_edge"])
            .or(whole_number(&size["width"]).filter(|_| size["width"] == size["height"]))
    };
    let mut size = field(config, "size", 1024, longest)?;
    if let Some(most) = cap.map(|cap| cap.isqrt() / multiple * multiple).filter(|&most| most < size)
    {
        if most == 0 {
            return Err(too_few_pixels(multiple.pow(2).into()).into());
        }
        size = most;
        config.insert("size".into(), json!({ "longest_edge": size }));
    }
    prompt.token = token(config, "image_token", "[IMG]");
    prompt.line_break = token(config, "image_break_token", "[IMG_BREAK]");
    prompt.whole = "{tokens}".to_owned() + &token(config, "image_end_token", "[IMG_END]");
    Ok(ImageStep::WithinSide { multiple, size, filter: Kind::Pixtral.filter(config)? })
}
