//! The `gpt` recipe: pretrains a decoder on text.

mod model;
mod parameters;
mod sample;

use recipec_sdk::schema::{Data, Reader, ScheduleKind};
use recipec_sdk::{Draft, InlineFile, RecipeContext, Result};

use crate::parameters::{Parameters, Size};

recipec_sdk::recipe! {
    name: "gpt",
    summary: "Pretrain a GPT-2 or Llama style decoder on text",
    inputs: {
        "data": "Text files, JSON Lines or Megatron files; an embedded sample if unbound",
        "tokenizer": "tokenizer.json, or vocab.json and merges.txt; bytes if unbound",
        "validation": "Validation data, in place of 5% of `data`",
        "test": "Test data, measured after the last step",
    },
    build: build,
}

fn build(context: &mut RecipeContext, parameters: Parameters) -> Result<Draft> {
    let has_data = !context.input("data").is_empty();
    let preset = parameters.size.unwrap_or(if has_data { Size::Mini } else { Size::Tiny }).preset();
    let seq_len = parameters.seq_len.unwrap_or(preset.seq_len);

    let tokenizer = match &context.input("tokenizer")[..] {
        [] => context.tokenizer("bytes", &[])?,
        sources => context.tokenizer("hf-tokenizer", sources)?,
    };
    let model = model::describe(context, &parameters, &preset, tokenizer.vocab_size, seq_len);

    let bound = |input: &str| (!context.input(input).is_empty()).then(|| input.to_owned());
    let mut data = Data::new(Reader::text(tokenizer.id), "data", seq_len);
    data.validation = bound("validation");
    data.test = bound("test");
    if data.validation.is_none() {
        data.split = "95,5".to_owned();
    }

    let mut draft = Draft::new(model, data);
    if !has_data {
        draft.inline.insert("data".to_owned(), vec![InlineFile::text("sums.txt", sample::text())]);
    }
    draft.train.steps = Some(preset.steps);
    draft.train.global_batch = preset.global_batch;
    draft.train.micro_batch = preset.micro_batch;
    draft.optimizer.lr = preset.lr;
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
