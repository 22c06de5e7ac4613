//! The `llava` recipe: trains an image encoder, a connector and a language model together.

mod model;
mod parameters;

use recipec_recipe_common::templates::Template;
use recipec_recipe_common::{Format, Pace, conversations, embed, set_balance, shapes, usual_draft};
use recipec_sdk::schema::{Conversations, Part};
use recipec_sdk::{Draft, RecipeContext, Result};

use crate::model::Assembled;
pub use crate::parameters::Parameters;

recipec_sdk::recipe! {
    name: "llava",
    summary: "Train a vision-language model, LLaVA's way",
    inputs: {
        "data": "Conversations: JSON, JSON Lines, shards or an Energon folder; shapes if unbound",
        "images": "The folder of the pictures that records name",
        "model": "A whole vision-language model, or an earlier run",
        "adapter": "A peft adapter of `model`, to go on training",
        "template": "A Jinja file, or a model whose chat template to take",
        "tokenizer": "A tokenizer in place of the model's own",
        "vision": "A CLIP or SigLIP tower, or a model that has one; fresh if unbound",
        "language": "A language model, or a model that has one; fresh if unbound",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    plugins: ["bytes", "hf-model", "hf-tokenizer", "image"],
    export_if: feature = "component",
    build: build,
}

/// The recipe's draft, for another recipe to edit.
pub fn build(context: &mut RecipeContext, parameters: Parameters) -> Result<Draft> {
    let mut format =
        Format::of(context, parameters.template, parameters.special_tokens.as_deref())?;
    let Assembled { mut model, tokenizer, processor } =
        model::assemble(context, &parameters, &mut format)?;
    let stage = parameters.stage.unwrap_or(if context.bound("model").is_some() { 2 } else { 1 });
    let is_fresh = !model.pretrained.iter().any(|weights| weights.parts.contains(&Part::Decoder));
    let frozen: &[Part] = if stage == 1 { &[Part::Vision, Part::Decoder] } else { &[Part::Vision] };
    set_balance(context, &mut model, parameters.balance);
    parameters.tuning.apply(context, &mut model, frozen)?;
    format.train_new_rows(context, &mut model);
    // peft saves modules, and this row is in none.
    let has_line_end = model.connector.as_ref().is_some_and(|connector| connector.line_end);
    if has_line_end && model.lora.is_some() && parameters.tuning.freeze.is_none() {
        model.frozen.push("connector.line_end".to_owned());
    }
    model.export = context.export("hf-model", &model, &tokenizer, Some(&processor))?;

    let has_data = context.bound("data").is_some();
    let mut reader = Conversations::new(tokenizer.id);
    reader.processor = Some(processor.id);
    reader.images = context.bound("images");
    // Only a connector that has learned nothing yet is aligned on bare captions.
    let is_aligning = stage == 1 && context.bound("model").is_none() && !(is_fresh && has_data);
    let usual_template = match tokenizer.has_chat_template {
        _ if is_aligning => Template::Plain,
        true => Template::Model,
        false => Template::V1,
    };
    let marker = processor.marker.as_ref().unwrap_or(&processor.token);
    format.choose(usual_template, marker, &mut reader);
    reader.packing = parameters.packing.unwrap_or(false);

    // The settings of a pretrained model are LLaVA-1.5's.
    let mut pace = match stage {
        _ if is_fresh => Pace::steps(if has_data { 500 } else { 2000 }, 32, 32, 2e-3),
        1 => Pace::one_epoch(256, 4, 1e-3),
        _ => Pace::one_epoch(128, 4, if model.lora.is_some() { 2e-4 } else { 2e-5 }),
    };
    if reader.packing {
        (pace.global_batch, pace.micro_batch) = (pace.global_batch / 4, 1);
    }
    let data = conversations(context, reader, &model, parameters.seq_len);
    let mut draft = usual_draft(model, data, pace);
    if !has_data {
        embed(&mut draft, "data", "shapes.jsonl", shapes::records());
        draft.eval.answers = 200;
    }
    if !is_fresh {
        draft.optimizer.betas = [0.9, 0.999];
        draft.optimizer.weight_decay = 0.0;
    }
    draft.optimizer.groups = parameters.rates.groups();
    draft.eval.max_samples = Some(256);
    draft.checkpoint.every = Some(1000);
    Ok(draft)
}
