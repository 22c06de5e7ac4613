//! The `image` plugin: turns the settings of an image processor into steps.

mod any_size;
mod files;
mod molmo;
mod options;
mod settings;
mod squares;

use recipec_sdk::schema::{Alpha, DeepGray, Processor};
use recipec_sdk::{Description, PluginContext, Result};

use crate::options::Options;
use crate::settings::{Kind, refuse_unknown_keys};

recipec_sdk::plugin! {
    name: "image",
    summary: "Hugging Face image processors: preprocessor_config.json",
    describe: describe,
}

fn describe(context: &mut PluginContext) -> Result<Description> {
    let options: Options = context.options()?;
    let mut config =
        context.sources().first().map_or_else(|| Ok(options.config.clone()), files::read)?;
    let mut processor = if molmo::is_described_by(&config) {
        let Options { tiling, pad, max_pixels, tower_only, .. } = options;
        molmo::steps(&config, tiling.or(pad).is_some() || max_pixels.is_some() || tower_only)?
    } else {
        config.remove("processor_class");
        match Kind::of(&config)? {
            kind if kind.keeps_the_shape() => any_size::describe(kind, &options, &mut config)?,
            kind => squares::describe(kind, &options, &mut config)?,
        }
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
