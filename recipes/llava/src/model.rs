//! Loads a whole model, or joins an image encoder and a language model with a new connector.

use recipec_recipe_common::Format;
use recipec_recipe_common::sight::Size;
use recipec_sdk::schema::{Activation, Connector, Decoder, Model, Part, Pretrained, Vision};
use recipec_sdk::{
    BoundSource, Code, Problem, ProcessorHandle, RecipeContext, Result, TokenizerHandle,
};
use serde_json::{Value, json};

use crate::parameters::Parameters;

pub struct Assembled {
    pub model: Model,
    pub tokenizer: TokenizerHandle,
    pub processor: ProcessorHandle,
}

pub fn assemble(
    context: &mut RecipeContext,
    set: &Parameters,
    format: &mut Format,
) -> Result<Assembled> {
    let [whole, mut eyes, mut language] =
        ["model", "vision", "language"].map(|input| context.input(input));
    if !whole.is_empty() {
        if !eyes.is_empty() || !language.is_empty() {
            let problem = Problem::error(
                Code::Conflict,
                "`model` is a whole model, and so has both parts already",
            );
            return Err(problem.hint("bind either `model`, or `vision` and `language`").into());
        }
        eyes = whole.clone();
        language = whole.clone();
    }
    if !language.is_empty() {
        set.sizes.refuse(context, &[("size", set.size.is_some() && !eyes.is_empty())]);
    }
    let size = set.size.unwrap_or(Size::Tiny);

    let mut pretrained = Vec::new();
    let (vision, connector, decoder) = match &whole[..] {
        [] => separate_parts(context, &eyes, &language, &mut pretrained)?,
        _ => {
            let parts = context.model("hf-model", &whole)?;
            pretrained.extend(parts.pretrained);
            let connector =
                parts.connector.filter(|connector| !connector.marks_padding).ok_or_else(|| {
                    let problem = Problem::error(
                        Code::UnsupportedInput,
                        "this is not a whole vision-language model of LLaVA's kind",
                    )
                    .at("model");
                    problem.hint("bind it as `vision` or `language`; Molmo has the `molmo` recipe")
                })?;
            (parts.vision, connector, parts.decoder)
        }
    };
    let vision = vision.unwrap_or_else(|| size.vision(context));
    let processor = processor(context, set, &eyes, &vision, whole.is_empty())?;
    let tokenizer = format.tokenizer(context, &language, &[&processor.token])?;
    let mut decoder = match decoder {
        Some(decoder) => decoder,
        None => size.decoder(context, &set.sizes, tokenizer.vocab_size),
    };
    decoder.make_room_for(tokenizer.vocab_size);
    if let Some(dropout) = set.dropout {
        decoder.set_dropout(dropout);
    }
    let mut model = Model::new(decoder);
    model.vision = Some(vision);
    model.connector = Some(connector);
    model.pretrained = pretrained;
    Ok(Assembled { model, tokenizer, processor })
}

fn separate_parts(
    context: &mut RecipeContext,
    eyes: &[BoundSource],
    language: &[BoundSource],
    pretrained: &mut Vec<Pretrained>,
) -> Result<(Option<Vision>, Connector, Option<Decoder>)> {
    let mut take = |sources: &[BoundSource], part: Part| -> Result<_> {
        let Some(source) = sources.first() else { return Ok(None) };
        let mut parts = context.model("hf-model", sources)?;
        let mut weights =
            parts.pretrained.take().filter(|weights| weights.parts.contains(&part)).ok_or_else(
                || {
                    let problem = Problem::error(
                        Code::UnsupportedInput,
                        format!("this model has no {} part", part.name()),
                    );
                    problem
                        .at(&source.input)
                        .hint("`vision` takes an image encoder, and `language` a language model")
                },
            )?;
        weights.parts = vec![part];
        pretrained.push(weights);
        Ok(Some(parts))
    };
    let mut vision = take(eyes, Part::Vision)?.and_then(|parts| parts.vision);
    let decoder = take(language, Part::Decoder)?.and_then(|parts| parts.decoder);
    // LLaVA takes the patches before the last block, which serves the tower's own objective.
    if let Some(vision) = &mut vision {
        vision.features.skipped_layers = 1;
        vision.features.final_norm = false;
        vision.features.drop_first = vision.class_token;
    }
    let mut connector = Connector::default();
    connector.activation = Some(Activation::Gelu);
    connector.bias = true;
    Ok((vision, connector, decoder))
}

fn processor(
    context: &mut RecipeContext,
    set: &Parameters,
    sources: &[BoundSource],
    vision: &Vision,
    tower_only: bool,
) -> Result<ProcessorHandle> {
    let mut options = json!({
        "tiling": set.tiling,
        "pad": set.pad,
        "orientation": set.orientation,
        "deep_gray": set.deep_gray,
        "tower_only": tower_only,
    });
    if let Some(most) = set.max_pixels {
        options["max_pixels"] = most.into();
    }
    options["config"] = match sources.first() {
        Some(source) if source.kind != "run" => {
            return context.processor("image", sources, &options);
        }
        Some(_) => {
            let earlier = context.processor("image", sources, &json!({}))?;
            options["orientation"] = json!(set.orientation.or(earlier.orientation));
            options["deep_gray"] = json!(set.deep_gray.or(earlier.deep_gray));
            Value::Object(earlier.config)
        }
        None => json!({
            "image_processor_type": "SiglipImageProcessor",
            "size": { "height": vision.image_size, "width": vision.image_size },
        }),
    };
    context.processor("image", &[], &options)
}
