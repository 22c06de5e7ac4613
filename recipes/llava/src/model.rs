//! Loads a whole model, or joins an image encoder and a language model with a new connector.

use recipec_sdk::schema::{
    Activation, Attention, Blocks, Connector, Decoder, Mlp, MlpKind, Model, Norm, NormKind, Part,
    Positions, Pretrained, Vision,
};
use recipec_sdk::{
    BoundSource, Code, Problem, ProcessorHandle, RecipeContext, Result, TokenizerHandle,
};
use serde_json::{Value, json};

use crate::parameters::{Parameters, Preset, Size};

pub struct Assembled {
    pub model: Model,
    pub tokenizer: TokenizerHandle,
    pub processor: ProcessorHandle,
}

pub fn assemble(context: &mut RecipeContext, set: &Parameters) -> Result<Assembled> {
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
        (eyes, language) = (whole.clone(), whole.clone());
    }
    if !language.is_empty() {
        let sizes = [
            ("layers", set.layers),
            ("width", set.width),
            ("ffn", set.ffn),
            ("heads", set.heads),
            ("kv_heads", set.kv_heads),
        ];
        context.refuse_unused(
            &sizes.map(|(name, size)| (name, size.is_some())),
            "the language model is pretrained",
        );
        context.refuse_unused(
            &[("size", set.size.is_some() && !eyes.is_empty())],
            "no part starts fresh",
        );
    }
    let preset = set.size.unwrap_or(Size::Tiny).preset();

    let mut pretrained = Vec::new();
    let (vision, connector, decoder) = match &whole[..] {
        [] => separate_parts(context, &eyes, &language, &mut pretrained)?,
        _ => {
            let parts = context.model("hf-model", &whole)?;
            pretrained.extend(parts.pretrained);
            let connector = parts.connector.ok_or_else(|| {
                let problem = Problem::error(
                    Code::UnsupportedInput,
                    "this is not a whole vision-language model",
                )
                .at("model");
                problem.hint("bind it as `vision` or `language`")
            })?;
            (parts.vision, connector, parts.decoder)
        }
    };
    let vision = vision.unwrap_or_else(|| fresh_vision(&preset));
    let processor = processor(context, set, &eyes, &vision, whole.is_empty())?;
    let plugin = if language.is_empty() { "bytes" } else { "hf-tokenizer" };
    let tokenizer = context.tokenizer_with(plugin, &language, &[&processor.token])?;

    let mut decoder = match decoder {
        Some(decoder) => decoder,
        None => fresh_decoder(context, set, &preset, tokenizer.vocab_size),
    };
    decoder.make_room_for(tokenizer.vocab_size);
    if let Some(dropout) = set.dropout {
        decoder.set_dropout(dropout);
    }
    let mut model = Model::new(decoder);
    (model.vision, model.connector, model.pretrained) = (Some(vision), Some(connector), pretrained);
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
    (connector.activation, connector.bias) = (Some(Activation::Gelu), true);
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
        "deep_grey": set.deep_grey,
        "tower_only": tower_only,
    });
    options["config"] = match sources.first() {
        Some(source) if source.kind != "run" => {
            return context.processor("image", sources, &options);
        }
        Some(_) => {
            let earlier = context.processor("image", sources, &json!({}))?;
            options["orientation"] = json!(set.orientation.or(earlier.orientation));
            options["deep_grey"] = json!(set.deep_grey.or(earlier.deep_grey));
            Value::Object(earlier.config)
        }
        None => json!({
            "image_processor_type": "SiglipImageProcessor",
            "size": { "height": vision.image_size, "width": vision.image_size },
        }),
    };
    context.processor("image", &[], &options)
}

/// SigLIP's layout.
fn fresh_vision(preset: &Preset) -> Vision {
    let mut norm = Norm::new(NormKind::Layer, 1e-6);
    let mut attention = Attention::new(preset.heads, preset.heads, preset.width / preset.heads);
    let mut mlp = Mlp::new(MlpKind::Plain, 4 * preset.width, Activation::GeluTanh);
    (norm.bias, attention.qkv_bias, attention.output_bias, mlp.bias) = (true, true, true, true);
    let blocks = Blocks::new(preset.layers, preset.width, norm, attention, mlp);
    let mut vision = Vision::new(preset.image_size, preset.patch_size, blocks);
    vision.patch_bias = true;
    vision
}

/// Llama's layout.
fn fresh_decoder(
    context: &mut RecipeContext,
    set: &Parameters,
    preset: &Preset,
    vocab_size: usize,
) -> Decoder {
    let (width, heads) = (set.width.unwrap_or(preset.width), set.heads.unwrap_or(preset.heads));
    let attention =
        Attention::new(heads, set.kv_heads.unwrap_or(heads), context.head_dim(width, heads));
    let mlp = Mlp::new(MlpKind::Gated, set.ffn.unwrap_or(2 * width), Activation::Silu);
    let blocks = Blocks::new(
        set.layers.unwrap_or(preset.layers),
        width,
        Norm::new(NormKind::Rms, 1e-5),
        attention,
        mlp,
    );
    Decoder::new(vocab_size, Positions::rope(10_000.0), blocks)
}
