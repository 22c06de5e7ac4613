//! The `image` plugin: turns the settings of a CLIP, SigLIP, LLaVA, Idefics3 or Molmo image
//! processor into steps.

mod molmo;
mod settings;

use recipec_sdk::schema::{
    Alpha, DeepGray, ImageProcessor, ImageStep, Orientation, Processor, Resampling,
};
use recipec_sdk::{Code, Description, PluginContext, Problem, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::settings::{Kind, Settings, Size, refuse_unknown_keys, unsupported};

recipec_sdk::plugin! {
    name: "image",
    summary: "Hugging Face image processors: preprocessor_config.json",
    describe: describe,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// The settings, where there is no source to read them from.
    config: Map<String, Value>,
    tiling: Option<bool>,
    /// Whether to centre the picture on a square of the mean colour first.
    pad: Option<bool>,
    orientation: Option<Orientation>,
    deep_gray: Option<DeepGray>,
    /// For a tower that leaves its model: one tile, and none of that model's tokens.
    tower_only: bool,
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let options: Options = context.options()?;
    let mut config = match context.sources().first() {
        Some(source) => {
            let nested = recipec_sdk::read_object(source, "processor_config.json")?;
            match nested.and_then(|mut file| file.remove("image_processor")) {
                Some(Value::Object(config)) => config,
                _ => recipec_sdk::read_object(source, "preprocessor_config.json")?.ok_or_else(
                    || {
                        let problem = Problem::error(
                            Code::MissingInput,
                            "there is no preprocessor_config.json",
                        );
                        problem.at(&source.input).hint("bind a model with an image encoder")
                    },
                )?,
            }
        }
        None => options.config.clone(),
    };
    let mut processor = if molmo::is_described_by(&config) {
        molmo::steps(
            &config,
            options.tiling.is_some() || options.pad.is_some() || options.tower_only,
        )?
    } else {
        apply(&options, &mut config)?;
        steps(&Settings::read(&config)?)?
    };
    refuse_unknown_keys(&config)?;
    processor.orientation = options.orientation.unwrap_or(processor.orientation);
    // Pillow's ways would leave a drawing all black, and an X-ray all white.
    processor.alpha = Alpha::White;
    processor.deep_gray = options.deep_gray.unwrap_or(DeepGray::Scale);
    processor.config = config;
    let mut description = Description::default();
    description.processor = Some(Processor::Image(processor));
    Ok(description)
}

/// Options change the settings themselves, so that an export states them too.
fn apply(options: &Options, config: &mut Map<String, Value>) -> Result<()> {
    let settings = Settings::read(config)?;
    let mut kind = settings.kind;
    let mut changes = Map::new();
    config.remove("processor_class");
    if kind == Kind::Idefics3 && options.tower_only {
        let side = settings.tile_side()?;
        config
            .retain(|key, _| !["do_image_splitting", "do_pad", "max_image_size"].contains(&&**key));
        changes.insert("size".into(), json!({ "height": side, "width": side }));
        kind = Kind::Siglip;
    }
    let no_effect = |name: &str, why: &str| {
        Err(Problem::error(Code::NoEffect, why).at(name).hint("leave it out").into())
    };
    match (kind, options.tiling) {
        (Kind::Idefics3, Some(tiling)) => {
            _ = changes.insert("do_image_splitting".into(), tiling.into())
        }
        (_, Some(true)) => {
            return no_effect("tiling", "this model does not cut pictures into tiles");
        }
        _ => {}
    }
    match (kind, options.pad) {
        (Kind::Idefics3, Some(true)) => {
            return no_effect("pad", "this model stretches pictures to its tiles");
        }
        (Kind::Llava, Some(pad)) | (_, Some(pad @ true)) => {
            changes.extend(settings.as_stated());
            changes.insert("do_pad".into(), pad.into());
            kind = Kind::Llava;
        }
        _ => {}
    }
    config.extend(changes);
    config.insert("image_processor_type".into(), kind.class().into());
    Ok(())
}

fn steps(settings: &Settings) -> Result<ImageProcessor> {
    let mut processor = ImageProcessor::default();
    processor.rescale = settings.rescale;
    processor.mean = settings.mean;
    processor.std = settings.std;
    let to = |size| Resampling::new(size, settings.filter);
    if settings.pads {
        processor
            .steps
            .push(ImageStep::Pad { fill: settings.mean.map(|mean| (mean * 255.0) as u8) });
    }
    processor.steps.extend(match settings.size {
        None => None,
        Some(Size::Square(side)) => Some(ImageStep::Resize(to(side))),
        Some(Size::Shortest(side)) => Some(ImageStep::ShortestEdge(to(side))),
        Some(Size::Longest(side @ ..=4096)) if settings.kind == Kind::Idefics3 => {
            Some(ImageStep::LongestEdge(to(side)))
        }
        Some(Size::Longest(side)) => {
            return Err(unsupported("size.longest_edge", &side.into()).into());
        }
    });
    processor.steps.extend(settings.crop.map(|size| ImageStep::Crop { size }));
    if settings.kind == Kind::Idefics3 {
        let step = if settings.splits { ImageStep::Tile } else { ImageStep::Resize };
        processor.steps.push(step(to(settings.tile_side()?)));
        let fence = "<fake_token_around_image>";
        let prompt = &mut processor.prompt;
        prompt.tile = format!("{fence}<row_{{row}}_col_{{column}}>{{tokens}}");
        prompt.row_end = "\n".into();
        prompt.grid_end = "\n".into();
        prompt.whole = format!("{fence}<global-img>{{tokens}}{fence}");
    }
    Ok(processor)
}
