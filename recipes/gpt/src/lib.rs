//! The `gpt` recipe: pretrains a decoder on text.

mod model;
mod parameters;
mod sample;

use recipec_sdk::schema::{Data, Reader, ScheduleKind};
use recipec_sdk::{Draft, InlineFile, RecipeContext, Result};

use crate::parameters::{Parameters, Size};

recipec_sdk::recipe! {
    name: "gpt",
    summary: "Train a GPT-2 or Llama style decoder on text, fresh or pretrained",
    inputs: {
        "data": "Text files, JSON Lines or Megatron files; an embedded sample if unbound",
        "tokenizer": "tokenizer.json, or vocab.json and merges.txt; bytes if unbound",
        "model": "A pretrained language model or an earlier run to continue, with its tokenizer",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    build: build,
}

fn build(context: &mut RecipeContext, parameters: Parameters) -> Result<Draft> {
    let (has_data, is_pretrained) =
        (context.bound("data").is_some(), context.bound("model").is_some());
    let preset = parameters.size.unwrap_or(if has_data { Size::Mini } else { Size::Tiny }).preset();

    let tokenizer = match context.bound("tokenizer").or(context.bound("model")) {
        Some(input) => context.tokenizer("hf-tokenizer", &context.input(&input))?,
        None => context.tokenizer("bytes", &[])?,
    };
    let mut seq_len = parameters.seq_len.unwrap_or(preset.seq_len);
    let mut model = match is_pretrained {
        true => model::pretrained(context, &parameters, tokenizer.vocab_size)?,
        false => model::fresh(context, &parameters, &preset, tokenizer.vocab_size, seq_len),
    };
    if let Some(max_len) = model.decoder.positions.max_len().filter(|_| is_pretrained) {
        seq_len = parameters.seq_len.unwrap_or(max_len.min(1024));
    }
    model.frozen = parameters.freeze.unwrap_or_default();
    model.export = context.export("hf-model", &model, &tokenizer, None)?;

    let mut data = Data::new(Reader::text(tokenizer.id), "data", seq_len);
    (data.validation, data.test) = (context.bound("validation"), context.bound("test"));
    if data.validation.is_none() {
        data.split = "95,5".to_owned();
    }

    let mut draft = Draft::new(model, data);
    if !has_data {
        draft.inline.insert("data".to_owned(), vec![InlineFile::text("sums.txt", sample::text())]);
    }
    (
        draft.train.steps,
        draft.train.epochs,
        draft.train.global_batch,
        draft.train.micro_batch,
        draft.optimizer.lr,
    ) = match is_pretrained {
        true => (None, Some(1.0), 8, 1, 5e-5),
        false => (Some(preset.steps), None, preset.global_batch, preset.micro_batch, preset.lr),
    };
    draft.optimizer.schedule.kind = ScheduleKind::Cosine;
    draft.optimizer.schedule.warmup_ratio = Some(0.03);
    draft.optimizer.schedule.min_lr_ratio = Some(0.1);
    draft.eval.every = Some(250);
    draft.eval.max_samples = Some(512);
    draft.checkpoint.every = Some(500);
    draft.checkpoint.every_minutes = Some(30.0);
    draft.checkpoint.keep = Some(3);
    Ok(draft)
}
