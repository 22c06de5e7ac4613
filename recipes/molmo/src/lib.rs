//! The `molmo` recipe: trains Molmo, with its overlapping crops and pooled features.

use recipec_recipe_common::sight::Size;
use recipec_recipe_common::templates::{self, Template};
use recipec_recipe_common::{
    Format, MAX, Pace, Rates, Sizes, Tuning, conversations, embed, require_known_family, shapes,
    usual_draft,
};
use recipec_sdk::schema::{
    Activation, Connector, Conversations, DeepGray, Model, Orientation, Part,
};
use recipec_sdk::{Code, Draft, Problem, ProcessorHandle, RecipeContext, Result, TokenizerHandle};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const PICTURE_TOKENS: [&str; 4] = ["<im_start>", "<im_end>", "<im_patch>", "<im_col>"];

recipec_sdk::recipe! {
    name: "molmo",
    summary: "Fine-tune Molmo-7B-D, without running its code, or train a fresh model like it",
    inputs: {
        "data": "Conversations: JSON, JSON Lines, shards or an Energon folder; shapes if unbound",
        "images": "The folder of the pictures that records name",
        "model": "A Molmo model or an earlier run; a fresh one if unbound",
        "tokenizer": "A tokenizer in place of the model's own",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    plugins: ["bytes", "hf-model", "hf-tokenizer", "image"],
    export_if: feature = "component",
    build: build,
}

#[derive(Deserialize, JsonSchema)]
pub struct Parameters {
    /// The most tokens in one sample; 2048 unless set.
    #[schemars(range(min = 1, max = MAX))]
    seq_len: Option<usize>,
    /// Dropout in the language model; 0 unless set.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    dropout: Option<f64>,
    /// The most crops of a picture, besides the whole; as the model says unless set.
    #[schemars(range(min = 1, max = 256))]
    max_crops: Option<u32>,
    /// Whether pictures are turned as their EXIF data says; `upright` unless set.
    orientation: Option<Orientation>,
    /// How 16-bit grey pictures become 8-bit; `scale` unless set, and `clip` is as in Pillow.
    deep_gray: Option<DeepGray>,
    #[serde(flatten)]
    tuning: Tuning,
    #[serde(flatten)]
    rates: Rates,
    /// The size of a fresh model; `tiny` unless set.
    size: Option<Size>,
    #[serde(flatten)]
    sizes: Sizes,
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, mut set: Parameters) -> Result<Draft> {
    let is_pretrained = context.bound("model").is_some();
    let has_data = context.bound("data").is_some();
    require_known_family(context)?;
    let own = context.input("model");
    let tokenizer = Format::default().tokenizer(context, &own, &PICTURE_TOKENS)?;
    let (mut model, stored) =
        if is_pretrained { pretrained(context, &set)? } else { fresh(context, &set, &tokenizer) };
    let processor = processor(context, &set, stored)?;
    if let Some(dropout) = set.dropout {
        model.decoder.set_dropout(dropout);
    }
    let has_lora = set.tuning.lora_rank.is_some_and(|rank| rank > 0);
    set.tuning.apply(context, &mut model, if has_lora { &[Part::Vision] } else { &[] })?;
    if let Some(export) = model.export.as_mut().filter(|_| set.max_crops.is_some()) {
        export.copies.remove("preprocessor_config.json");
    }
    if is_pretrained && !model.frozen.iter().any(|pattern| pattern == "vision") {
        set.rates.vision_lr_scale.get_or_insert(0.2);
    }

    let mut reader = Conversations::new(tokenizer.id);
    reader.processor = Some(processor.id);
    reader.images = context.bound("images");
    templates::choose(Template::Molmo, &processor.token, &mut reader);
    let pace = match is_pretrained {
        true => Pace::one_epoch(128, 1, if has_lora { 1e-4 } else { 1e-5 }),
        false => Pace::steps(if has_data { 500 } else { 1500 }, 32, 32, 2e-3),
    };
    let data = conversations(context, reader, &model, set.seq_len);
    let mut draft = usual_draft(model, data, pace);
    draft.optimizer.groups = set.rates.groups();
    if !has_data {
        embed(&mut draft, "data", "shapes.jsonl", shapes::records());
        draft.eval.answers = 200;
    }
    Ok(draft)
}

fn pretrained(context: &mut RecipeContext, set: &Parameters) -> Result<(Model, ProcessorHandle)> {
    set.sizes.refuse(context, &[("size", set.size.is_some())]);
    let sources = context.input("model");
    let parts = context.model("hf-model", &sources)?;
    let is_molmo = parts.connector.as_ref().is_some_and(|connector| connector.marks_padding);
    let mut model = Model::new(parts.decoder.filter(|_| is_molmo).ok_or_else(|| {
        Problem::error(Code::UnsupportedInput, "this is not a Molmo")
            .at("model")
            .hint("the `llava` recipe trains the other models that see")
    })?);
    model.vision = parts.vision;
    model.connector = parts.connector;
    model.export = parts.export;
    model.pretrained.extend(parts.pretrained);
    Ok((model, context.processor("image", &sources, &json!({}))?))
}

fn fresh(
    context: &mut RecipeContext,
    set: &Parameters,
    tokenizer: &TokenizerHandle,
) -> (Model, ProcessorHandle) {
    let size = set.size.unwrap_or(Size::Tiny);
    let mut model =
        Model::new(size.decoder(context, &set.sizes, tokenizer.vocab_size - PICTURE_TOKENS.len()));
    model.decoder.input_only_rows = PICTURE_TOKENS.len();
    let vision = model.vision.insert(size.vision(context));
    vision.without_final_norm = true;
    vision.features.earlier_outputs = vec![vision.blocks.layers / 2];
    let connector = model.connector.insert(Connector::default());
    connector.merge = 2;
    connector.pooling = Some(vision.blocks.attention.clone());
    connector.activation = Some(Activation::Silu);
    connector.gated_ffn = Some(model.decoder.blocks.mlp.ffn);
    connector.marks_padding = true;
    connector.adds = true;

    let margin = if vision.patches_per_side() > 4 { 2 } else { 0 };
    let mut processor = ProcessorHandle::default();
    processor.config.extend(
        [
            ("image_processor_type", json!("MolmoImageProcessor")),
            ("base_image_input_size", json!([vision.image_size, vision.image_size])),
            ("image_patch_size", json!(vision.patch_size)),
            ("overlap_margins", json!([margin, margin])),
            ("max_crops", json!(4)),
        ]
        .map(|(key, value)| (key.to_owned(), value)),
    );
    (model, processor)
}

/// The stored processor, with the user's changes.
fn processor(
    context: &mut RecipeContext,
    set: &Parameters,
    mut stored: ProcessorHandle,
) -> Result<ProcessorHandle> {
    stored.config.extend(set.max_crops.map(|crops| ("max_crops".to_owned(), crops.into())));
    let orientation = set.orientation.or(stored.orientation);
    let deep_gray = set.deep_gray.or(stored.deep_gray);
    context.processor(
        "image",
        &[],
        &json!({ "config": stored.config, "orientation": orientation, "deep_gray": deep_gray }),
    )
}
