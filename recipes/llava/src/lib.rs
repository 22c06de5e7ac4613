//! The `llava` recipe: trains an image encoder, a connector and a language model together.

mod model;
mod parameters;
mod sample;
mod templates;

use recipec_sdk::schema::{Conversations, Data, Group, Part, Reader, ScheduleKind};
use recipec_sdk::{Draft, InlineFile, RecipeContext, Result};

use crate::model::Assembled;
use crate::parameters::{Parameters, Template};

recipec_sdk::recipe! {
    name: "llava",
    summary: "Train a vision-language model, LLaVA's way",
    inputs: {
        "data": "Conversations: JSON, JSON Lines, shards or an Energon folder; shapes if unbound",
        "images": "The folder of the pictures that records name",
        "model": "A whole LLaVA or Idefics3 model, or an earlier run",
        "vision": "A CLIP or SigLIP tower, or a model that has one; fresh if unbound",
        "language": "A language model, or a model that has one; fresh if unbound",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    build: build,
}

fn build(context: &mut RecipeContext, parameters: Parameters) -> Result<Draft> {
    let Assembled { mut model, tokenizer, processor } = model::assemble(context, &parameters)?;
    let stage = parameters.stage.unwrap_or(if context.bound("model").is_some() { 2 } else { 1 });
    let is_pretrained =
        |part: &Part| model.pretrained.iter().any(|weights| weights.parts.contains(part));
    let is_fresh = !is_pretrained(&Part::Decoder);
    let frozen: &[Part] = if stage == 1 { &[Part::Vision, Part::Decoder] } else { &[Part::Vision] };
    let frozen = frozen
        .iter()
        .filter(|part| is_pretrained(part))
        .map(|part| part.name().to_owned())
        .collect();
    model.frozen = parameters.freeze.clone().unwrap_or(frozen);
    model.export = context.export("hf-model", &model, &tokenizer, Some(&processor))?;

    let has_data = context.bound("data").is_some();
    let mut reader = Conversations::new(tokenizer.id);
    (reader.processor, reader.images) = (Some(processor.id), context.bound("images"));
    // Only a connector that has learned nothing yet is aligned on bare captions.
    let is_aligning = stage == 1 && context.bound("model").is_none() && !(is_fresh && has_data);
    let usual_template = match tokenizer.has_chat_template {
        _ if is_aligning => Template::Plain,
        true => Template::Model,
        false => Template::V1,
    };
    templates::choose(parameters.template.unwrap_or(usual_template), &processor.token, &mut reader);

    let longest = model.decoder.positions.max_len().map_or(2048, |length| length.min(2048));
    let mut data =
        Data::new(Reader::Conversations(reader), "data", parameters.seq_len.unwrap_or(longest));
    (data.validation, data.test) = (context.bound("validation"), context.bound("test"));
    if data.validation.is_none() && !has_own_splits(context)? {
        data.split = "95,5".to_owned();
    }

    let mut draft = Draft::new(model, data);
    if !has_data {
        draft
            .inline
            .insert("data".to_owned(), vec![InlineFile::text("shapes.jsonl", sample::records())]);
        draft.eval.answers = 200;
    }
    // The settings of a pretrained model are LLaVA-1.5's.
    (
        draft.train.steps,
        draft.train.epochs,
        draft.train.global_batch,
        draft.train.micro_batch,
        draft.optimizer.lr,
    ) = match stage {
        _ if is_fresh => (Some(if has_data { 500 } else { 2000 }), None, 32, 32, 2e-3),
        1 => (None, Some(1.0), 256, 4, 1e-3),
        _ => (None, Some(1.0), 128, 4, 2e-5),
    };
    if !is_fresh {
        (draft.optimizer.betas, draft.optimizer.weight_decay) = ([0.9, 0.999], 0.0);
    }
    let scales = [
        (Part::Vision, parameters.vision_lr_scale),
        (Part::Connector, parameters.connector_lr_scale),
        (Part::Decoder, parameters.decoder_lr_scale),
    ];
    draft.optimizer.groups = scales
        .into_iter()
        .filter_map(|(part, scale)| Some(Group::new(part.name(), scale?)))
        .collect();
    draft.optimizer.schedule.kind = ScheduleKind::Cosine;
    draft.optimizer.schedule.warmup_ratio = Some(0.03);
    draft.eval.every = Some(250);
    draft.eval.max_samples = Some(256);
    draft.checkpoint.every = Some(1000);
    draft.checkpoint.every_minutes = Some(30.0);
    draft.checkpoint.keep = Some(3);
    Ok(draft)
}

/// Whether the data is an Energon folder.
fn has_own_splits(context: &RecipeContext) -> Result<bool> {
    for source in context.input("data").iter().filter(|source| source.kind == "folder") {
        if recipec_sdk::entries(source, "")?.iter().any(|name| name == ".nv-meta/") {
            return Ok(true);
        }
    }
    Ok(false)
}
